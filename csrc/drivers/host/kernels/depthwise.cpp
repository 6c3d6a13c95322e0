// Each lane has a channel of its own. So the arithmetic is a scalar convolution's, and fills the
// vectors whatever the size of the image, the stride or the layout.

#include "drivers/host/kernels/convolution.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

constexpr int kTogether = 8;  // Positions whose sums don't wait for each other.

// Where each input, each window and each tap lies in a plane: one image with its padding.
struct Places {
  explicit Places(const Convolution& c) {
    for (const Convolution::Side& side : c.sides) {
      const int64_t length = side.input + 2 * side.padding;
      const auto extend = [&](std::vector<int64_t>& places, int64_t count, int64_t first,
                              int64_t step) {
        std::vector<int64_t> longer(places.size() * count);
        int64_t* next = longer.data();
        for (const int64_t place : places) {
          for (int64_t i = 0; i < count; ++i) *next++ = place * length + first + i * step;
        }
        places = std::move(longer);
      };
      extend(inputs, side.input, side.padding, 1);
      extend(windows, side.output, 0, side.stride);
      extend(taps, side.taps, 0, side.dilation);
      size *= length;
    }
  }

  std::vector<int64_t> inputs{0}, windows{0}, taps{0};
  int64_t size = 1;
};

// One thread's work on a vector of channels.
class Channels {
 public:
  Channels(const Convolution& c, const Places& places)
      : c_(c), places_(places), plane_(places.size), weights_(places.taps.size()) {}

  void select(int64_t vector) { channels_ = Span{0, c_.groups}.from(vector * kWidth, kWidth); }

  void read_weights(const Operand& bias) {
    for_each_piece(c_.weight, 0, 0, [&](const View& view, Span taps) {
      read(view);
      std::copy_n(piece_, taps.count, &weights_[taps.first]);
    });
    bias_ = Floats{};
    if (bias.data == nullptr) return;
    for_each_piece(bias, 0, 0, [&](const View& view, Span) { read(view); });
    bias_ = piece_[0];
  }

  void convolve(int64_t image) {
    read_plane(image);
    for_each_piece(c_.output, 1, image, [&](const View& view, Span positions) {
      for (int first = 0; first < positions.count; first += kTogether) {
        const Floats* windows[kTogether];
        Floats sums[kTogether];
        unrolled<kTogether>([&](int i) HOST_INLINE {
          windows[i] = window(std::min(positions.first + first + i, positions.end() - 1));
          sums[i] = bias_;
        });
        const Floats* weight = weights_.data();
        for (const int64_t tap : places_.taps) {
          unrolled<kTogether>([&](int i) HOST_INLINE { sums[i] += *weight * windows[i][tap]; });
          ++weight;
        }
        unrolled<kTogether>([&](int i) HOST_INLINE { piece_[first + i] = sums[i]; });
      }
      write(view);
    });
  }

  void spread_gradient(int64_t image) {
    std::ranges::fill(plane_, bias_);
    for_each_piece(c_.output, 1, image, [&](const View& view, Span positions) {
      read(view);
      const int64_t* const windows = &places_.windows[positions.first];
      for (size_t t = 0; t < weights_.size(); ++t) {
        Floats *const shifted = &plane_[places_.taps[t]], weight = weights_[t];
#pragma GCC unroll 4
        for (int i = 0; i < positions.count; ++i) shifted[windows[i]] += weight * piece_[i];
      }
    });
    for_each_piece(c_.input, 1, image, [&](const View& view, Span positions) {
      const int64_t* const places = &places_.inputs[positions.first];
      const Floats* const plane = plane_.data();
      for (int i = 0; i < positions.count; ++i) piece_[i] = plane[places[i]];
      write(view);
    });
  }

  void sum_weight_gradient() {
    std::ranges::fill(weights_, Floats{});
    for (int64_t image = 0; image < c_.input.sizes[0]; ++image) {
      read_plane(image);
      for_each_piece(c_.output, 1, image, [&](const View& view, Span positions) {
        read(view);
        size_t t = 0;
        for (; t + 9 <= weights_.size(); t += 9) add_to_taps<9>(t, positions);
        for (; t + 4 <= weights_.size(); t += 4) add_to_taps<4>(t, positions);
        for (; t < weights_.size(); ++t) add_to_taps<1>(t, positions);
      });
    }
    for_each_piece(c_.weight, 0, 0, [&](const View& view, Span taps) {
      std::copy_n(&weights_[taps.first], taps.count, piece_);
      write(view);
    });
  }

 private:
  const Floats* window(int64_t position) const { return &plane_[places_.windows[position]]; }

  template <int kTaps>
  void add_to_taps(size_t first, Span positions) {
    int64_t taps[kTaps];
    std::copy_n(&places_.taps[first], kTaps, taps);
    Floats sums[kTaps] = {};
    for (int i = 0; i < positions.count; ++i) {
      const Floats *const values = window(positions.first + i), grad = piece_[i];
      unrolled<kTaps>([&](int t) HOST_INLINE { sums[t] += grad * values[taps[t]]; });
    }
    unrolled<kTaps>([&](int t) HOST_INLINE { weights_[first + t] += sums[t]; });
  }

  // Its padding stays 0.
  void read_plane(int64_t image) {
    for_each_piece(c_.input, 1, image, [&](const View& view, Span positions) {
      read(view);
      const int64_t* const places = &places_.inputs[positions.first];
      Floats* const plane = plane_.data();
      for (int i = 0; i < positions.count; ++i) plane[places[i]] = piece_[i];
    });
  }

  // Lists the positions of one image, or the taps, some at a time. The channels are in `dim`.
  template <class Body>
  void for_each_piece(const Operand& operand, int dim, int64_t image, const Body& body) {
    const View view(operand, image * operand.strides[0], Axis(1, 0).add_all(operand, 2),
                    {c_.groups, operand.strides[dim]});
    columns_.list(view.columns, channels_);
    const Span all{0, view.rows.size};
    for (int64_t first = 0; first < all.count; first += std::size(piece_)) {
      const Span some = all.from(first, std::size(piece_));
      rows_.list(view.rows, some);
      body(view, some);
    }
  }

  Block block() { return {reinterpret_cast<float*>(piece_), kWidth}; }
  void read(const View& view) { read_block(view, rows_, columns_, block()); }
  void write(const View& view) { write_block(block(), view, rows_, columns_); }

  const Convolution& c_;
  const Places& places_;
  Span channels_{};
  std::vector<Floats> plane_, weights_;
  Floats bias_{}, piece_[256];
  Lines rows_, columns_;
};

// How many planes are worth a thread's while.
int64_t planes_per_thread(const Places& places) {
  return ceil_div(16384, places.windows.size() * places.taps.size() + places.size + 256);
}

void for_each_image(const Convolution& c, const Operand& bias, void (Channels::*work)(int64_t)) {
  const Places places(c);
  const int64_t images = c.input.sizes[0], planes = ceil_div(c.groups, kWidth) * images;
  parallel_for(planes, planes_per_thread(places), [&](int64_t begin, int64_t end) {
    Channels channels(c, places);
    for (int64_t plane = begin; plane < end; ++plane) {
      if (plane == begin || plane % images == 0) {
        channels.select(plane / images);
        channels.read_weights(bias);
      }
      (channels.*work)(plane % images);
    }
  });
}

}  // namespace

void depthwise_forward(const Convolution& c, const Operand& bias) {
  for_each_image(c, bias, &Channels::convolve);
}

void depthwise_input_gradient(const Convolution& c, const Operand& bias) {
  for_each_image(c, bias, &Channels::spread_gradient);
}

void depthwise_weight_gradient(const Convolution& c) {
  const Places places(c);
  const int64_t grain = ceil_div(planes_per_thread(places), c.input.sizes[0]);
  parallel_for(ceil_div(c.groups, kWidth), grain, [&](int64_t begin, int64_t end) {
    Channels channels(c, places);
    for (int64_t vector = begin; vector < end; ++vector) {
      channels.select(vector);
      channels.sum_weight_gradient();
    }
  });
}

}  // namespace host::MYDEV_ISA
