// Each lane has a channel of its own. So the arithmetic is a scalar convolution's, and fills the
// vectors whatever the size of the image, the stride or the layout.

#include "drivers/host/kernels/convolution.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

constexpr int kTogether = 8;  // Positions whose sums don't wait for each other.

// An operand with a column for each channel, and a row for each position of an image, or each tap.
struct Pieces {
  Pieces(const Operand& x, int channel_dim)
      : view(x, 0, Axis(1, 0).add_all(x, 2), {x.sizes[channel_dim], x.strides[channel_dim]}),
        image_stride(x.strides[0]) {
    const Span all{0, view.rows.size};
    rows.reserve(ceil_div(all.count, Lines::kMost));
    for (int64_t first = 0; first < all.count; first += Lines::kMost)
      rows.emplace_back(view.rows, all.from(first, Lines::kMost));
  }

  View view;
  int64_t image_stride;
  std::vector<Lines> rows;
};

// Where each input, each window and each tap lies in a plane: one image with its padding.
struct Places {
  Places(const Convolution& c, const Operand& bias)
      : input(c.input, 1), weight(c.weight, 0), output(c.output, 1), bias(bias, 0) {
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
    if (c.is_flipped) std::ranges::reverse(taps);
  }

  const Pieces input, weight, output, bias;
  std::vector<int64_t> inputs{0}, windows{0}, taps{0};
  int64_t size = 1;
};

// One thread's work on a vector of channels.
class Channels {
 public:
  Channels(const Convolution& c, const Places& places)
      : c_(c), places_(places), plane_(places.size), weights_(places.taps.size()) {}

  void select(int64_t vector) { channels_ = Span{0, c_.groups}.from(vector * kWidth, kWidth); }

  void read_weights() {
    for_each_piece(places_.weight, 0, [&](Span taps) {
      read();
      std::copy_n(piece_, taps.count, &weights_[taps.first]);
    });
    bias_ = Floats{};
    if (!places_.bias.view) return;
    for_each_piece(places_.bias, 0, [&](Span) { read(); });
    bias_ = piece_[0];
  }

  void convolve(int64_t image) {
    read_plane(image);
    for_each_piece(places_.output, image, [&](Span positions) {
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
      write();
    });
  }

  void spread_gradient(int64_t image) {
    std::ranges::fill(plane_, bias_);
    for_each_piece(places_.output, image, [&](Span positions) {
      read();
      const int64_t* const windows = &places_.windows[positions.first];
      for (size_t t = 0; t < weights_.size(); ++t) {
        Floats *const shifted = &plane_[places_.taps[t]], weight = weights_[t];
#pragma GCC unroll 4
        for (int i = 0; i < positions.count; ++i) shifted[windows[i]] += weight * piece_[i];
      }
    });
    for_each_piece(places_.input, image, [&](Span positions) {
      const int64_t* const places = &places_.inputs[positions.first];
      const Floats* const plane = plane_.data();
      for (int i = 0; i < positions.count; ++i) piece_[i] = plane[places[i]];
      write();
    });
  }

  void sum_weight_gradient() {
    std::ranges::fill(weights_, Floats{});
    for (int64_t image = 0; image < c_.input.sizes[0]; ++image) {
      read_plane(image);
      for_each_piece(places_.output, image, [&](Span positions) {
        read();
        size_t t = 0;
        for (; t + 9 <= weights_.size(); t += 9) add_to_taps<9>(t, positions);
        for (; t + 4 <= weights_.size(); t += 4) add_to_taps<4>(t, positions);
        for (; t < weights_.size(); ++t) add_to_taps<1>(t, positions);
      });
    }
    for_each_piece(places_.weight, 0, [&](Span taps) {
      std::copy_n(&weights_[taps.first], taps.count, piece_);
      write();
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
    for_each_piece(places_.input, image, [&](Span positions) {
      read();
      const int64_t* const places = &places_.inputs[positions.first];
      Floats* const plane = plane_.data();
      for (int i = 0; i < positions.count; ++i) plane[places[i]] = piece_[i];
    });
  }

  // Some positions of one image at a time, or some taps.
  template <class Body>
  void for_each_piece(const Pieces& pieces, int64_t image, const Body& body) {
    view_ = pieces.view.moved(image * pieces.image_stride);
    columns_.list(view_.columns, channels_);
    for (size_t i = 0; i < pieces.rows.size(); ++i) {
      rows_ = &pieces.rows[i];
      body(Span{int64_t(i) * Lines::kMost, rows_->count});
    }
  }

  Block block() { return {reinterpret_cast<float*>(piece_), kWidth}; }
  void read() { read_block(view_, *rows_, columns_, block()); }
  void write() { write_block(block(), view_, *rows_, columns_); }

  const Convolution& c_;
  const Places& places_;
  Span channels_{};
  std::vector<Floats> plane_, weights_;
  Floats bias_{}, piece_[Lines::kMost];
  View view_;
  const Lines* rows_ = nullptr;
  Lines columns_;
};

// How many planes are worth a thread's while.
int64_t planes_per_thread(const Places& places) {
  return ceil_div(16384, places.windows.size() * places.taps.size() + places.size + 256);
}

void for_each_image(const Convolution& c, const Operand& bias, void (Channels::*work)(int64_t)) {
  const Places places(c, bias);
  const int64_t images = c.input.sizes[0], planes = ceil_div(c.groups, kWidth) * images;
  parallel_for(planes, planes_per_thread(places), [&](int64_t begin, int64_t end) {
    Channels channels(c, places);
    for (int64_t plane = begin; plane < end; ++plane) {
      if (plane == begin || plane % images == 0) {
        channels.select(plane / images);
        channels.read_weights();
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
  // With a stride of 1 it is a convolution by the flipped filter, which stores less than spreading.
  Convolution flipped(c.output, c.weight, c.input, c.groups);
  flipped.is_flipped = true;
  for (const auto [input, taps, output, stride, padding, dilation] : c.sides) {
    const int64_t rest = (taps - 1) * dilation - padding;
    if (stride != 1 || rest < 0) return for_each_image(c, bias, &Channels::spread_gradient);
    flipped.sides.push_back({output, taps, input, 1, rest, dilation});
  }
  for_each_image(flipped, bias, &Channels::convolve);
}

void depthwise_weight_gradient(const Convolution& c) {
  const Places places(c, {});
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
