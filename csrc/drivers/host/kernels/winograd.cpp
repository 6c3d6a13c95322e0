// The sum over channels is one matrix product for each of the 16 terms. See winograd_tiles.h.

#include <atomic>
#include <numeric>
#include <ranges>

#include "drivers/host/kernels/winograd_tiles.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace winograd {
namespace {

// The transforms of tiles pay where there are channels enough to fill the vectors, and that of the
// filter where there are tiles enough.
bool is_faster(const Convolution& c) {
  const auto fits = [](const Convolution::Side& side) {
    return side.taps == 3 && side.stride == 1 && side.dilation == 1;
  };
  if (c.groups != 1 || c.sides.size() != 2 || !std::ranges::all_of(c.sides, fits)) return false;
  const int64_t height = c.sides[0].output, width = c.sides[1].output;
  const int64_t saved = 10 * height * width - 20 * ceil_div(height, 2) * ceil_div(width, 2);
  return std::min(c.weight.sizes[0], c.weight.sizes[1]) >= 16 && c.input.sizes[0] * saved > 600;
}

// Whether some tap is 0 in every filter, as in a causal mask or an identity. What such a tap meets
// must leave no trace, and the transforms would leave its rounding error.
bool has_masked_tap(const Operand& weight) {
  return with_single_or_half(weight.dtype, [&]<class T>(T) {
    const Dims& strides = weight.strides;
    const auto is_masked = [&](int tap) {
      const T* const first =
          reinterpret_cast<const T*>(weight.data) + tap / 3 * strides[2] + tap % 3 * strides[3];
      for (int64_t k = 0; k < weight.sizes[0]; ++k) {
        for (int64_t c = 0; c < weight.sizes[1]; ++c) {
          if (load_scalar<float>(first + k * strides[0] + c * strides[1]) != 0) return false;
        }
      }
      return true;
    };
    return std::ranges::any_of(std::views::iota(0, 9), is_masked);
  });
}

// The transforms subtract, and would turn an infinity into a NaN.
struct FiniteCheck {
  void add(Floats v) { zeros += v * 0.f; }
  bool passes() const { return total(zeros) == 0; }

  Floats zeros{};
};

// Some filters, as a row for each tap of each channel of the depth.
class Filters {
 public:
  static constexpr int kDepth = 32;

  // The depth is dimension `dim` of the weight, and the lanes are the other.
  Filters(const Operand& weight, int dim, Span depth, Span lanes)
      : view_(weight, 0, Axis(weight.sizes[dim], weight.strides[dim]).add_all(weight, 2),
              {weight.sizes[1 - dim], weight.strides[1 - dim]}),
        rows_(view_.rows, {9 * depth.first, 9 * depth.count}),
        columns_(view_.columns, lanes) {}

  void read() { read_block(view_, rows_, columns_, {values_[0], kTileColumns}); }
  void write() { write_block({values_[0], kTileColumns}, view_, rows_, columns_); }
  float* at(int channel, int tap, int lane) { return values_[9 * channel + tap] + lane; }

 private:
  const View view_;
  const Lines rows_, columns_;
  alignas(64) float values_[9 * kDepth][kTileColumns];
};

// With a row for each panel of kTileColumns output channels. Backward swaps the channels' roles,
// and flips the filter.
Terms transformed_filters(const Operand& weight, bool is_backward) {
  const Span depth{0, weight.sizes[!is_backward]}, outputs{0, weight.sizes[is_backward]};
  const int64_t panels = ceil_div(outputs.count, kTileColumns);
  Terms terms(panels, depth.count * kTileColumns + 16);
  parallel_for(panels, ceil_div(64, depth.count), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const Span lanes = outputs.from(panel * kTileColumns, kTileColumns);
      for (int64_t first = 0; first < depth.count; first += Filters::kDepth) {
        const Span some = depth.from(first, Filters::kDepth);
        Filters filters(weight, !is_backward, some, lanes);
        filters.read();
        for (int c = 0; c < some.count; ++c) {
          for (int lane = 0; lane < lanes.count; lane += kWidth) {
            float* const to = terms.at(0, panel, (first + c) * kTileColumns + lane);
            transform<of_filter, 3, 4>(
                [&](int tap) { return filters.at(c, is_backward ? 8 - tap : tap, lane); },
                [to, apart = terms.term_stride](int term, Floats v) {
                  store_vector<float>(to + term * apart, v);
                });
          }
        }
      }
    }
  });
  return terms;
}

// Into a row for each tile, from `to` on.
template <auto kTransform, int kSide>
void transform_tiles(Slab<kSide>& slab, const Patch& patch, Span channels, const Terms& terms,
                     float* to) {
  slab.select(patch, channels);
  slab.read();
  const int64_t apart = terms.term_stride, row_stride = terms.row_stride;
  slab.for_each_tile([=](int tile, float* const* places) HOST_INLINE {
    for (int lane = 0; lane < channels.count; lane += kWidth) {
      float* const row = to + tile * row_stride + lane;
      transform<kTransform, kSide, 4>(
          [=](int i) { return places[i] + lane; },
          [=](int term, Floats v) { store_vector<float>(row + term * apart, v); });
    }
  });
}

// One thread's part of a forward, or of an input's gradient.
struct Convolver {
  void read(const Patch& patch) {
    const Span all{0, depth};
    for (int64_t first = 0; first < depth; first += kChannels) {
      transform_tiles<of_input>(source, patch, all.from(first, kChannels), inputs,
                                inputs.at(0, first / kBlockDepth * kTiles, first % kBlockDepth));
    }
  }

  void write(const Patch& patch, Span channels, FiniteCheck& check) {
    for (int term = 0; term < kTerms; ++term) {
      for (int64_t k = 0; k < depth; k += kBlockDepth) {
        const Block right{filters.at(term, channels.first / kTileColumns, k * kTileColumns),
                          kTileColumns, filters.row_stride};
        multiply_packed({inputs.at(term, k / kBlockDepth * kTiles),
                         right,
                         {sums.at(term, 0), kStride},
                         patch.tiles(),
                         int(Span{0, depth}.from(k, kBlockDepth).count),
                         int(channels.count),
                         1,
                         k == 0 ? 0.f : 1.f});
      }
    }
    alignas(64) float shifts[kChannels] = {};
    if (bias) read_block(bias, {bias.rows, {0, 1}}, {bias.columns, channels}, {shifts, 0});
    target.select(patch, channels);
    FiniteCheck own = check;
    const int64_t apart = sums.term_stride;
    target.for_each_tile([&](int tile, float* const* places) HOST_INLINE {
      for (int lane = 0; lane < channels.count; lane += kWidth) {
        const float* const row = sums.at(0, tile, lane);
        Floats all{};
        transform<to_output, 4, 2>([=](int term) { return row + term * apart; },
                                   [&](int i, Floats v) HOST_INLINE {
                                     all += v;
                                     store_vector<float>(places[i] + lane,
                                                         v + load_vector<float>(shifts + lane));
                                   });
        own.add(all);
      }
    });
    check = own;
    target.write();
  }

  const Terms& filters;
  const View bias;
  const int64_t depth;
  Slab<4> source;
  Slab<2> target;
  const Terms inputs{ceil_div(depth, kBlockDepth) * kTiles, kLeftStride}, sums{kTiles, kStride};
};

bool convolve(const Convolution& c, const Operand& bias, bool is_backward) {
  if (!is_faster(c) || has_masked_tap(c.weight)) return false;
  const Operand &source = is_backward ? c.output : c.input,
                &target = is_backward ? c.input : c.output;
  const auto padding = [&](int side) {
    return is_backward ? 2 - c.sides[side].padding : c.sides[side].padding;
  };
  const Terms filters = transformed_filters(c.weight, is_backward);
  const Patches patches(target);
  const Span outputs{0, target.sizes[1]};
  // Where a thread's share of patches would be uneven, threads share the output channels too.
  const int64_t threads = runtime->thread_count();
  const int64_t cuts =
      patches.size() >= 8 * threads ? 1 : threads / std::gcd(patches.size(), threads);

  std::atomic<bool> is_finite = true;
  parallel_for(patches.size() * cuts, 1, [&](int64_t begin, int64_t end) {
    Convolver convolver{filters,
                        {bias, 0, {1, 0}, {outputs.count, bias.strides[0]}},
                        source.sizes[1],
                        {source, padding(0), padding(1)},
                        {target}};
    FiniteCheck check;
    for (int64_t i = begin; i < end; ++i) {
      const Patch patch = patches[i / cuts];
      if (i == begin || i % cuts == 0) convolver.read(patch);
      const Span own = outputs.share(i % cuts, cuts, kTileColumns);
      for (int64_t first = own.first; first < own.end(); first += kChannels) {
        convolver.write(patch, own.from(first, kChannels), check);
      }
    }
    if (!check.passes()) is_finite = false;
  });
  return is_finite;
}

// One thread's part of a weight's gradient: some input channels at a time, with all outputs.
struct GradientSummer {
  void sum(Span channels) {
    const Patches patches(c.output);
    const int64_t size = kTerms * inputs.term_stride, step = 1;
    const Operand scratch{
        reinterpret_cast<char*>(inputs.at(0, 0)), MYDEV_FLOAT32, {&size, 1}, {&step, 1}};
    const View by_channel(scratch, 0, {kChannels, 1}, {kTiles, kStride});
    for (int64_t i = 0; i < patches.size(); ++i) {
      const Patch patch = patches[i];
      transform_tiles<of_input>(source, patch, channels, inputs, inputs.at(0, 0));
      const Lines rows(by_channel.rows, {0, channels.count}),
          tiles(by_channel.columns, {0, patch.tiles()});
      for (int term = 0; term < kTerms; ++term) {
        read_block(by_channel.moved(term * inputs.term_stride), rows, tiles,
                   {turned.at(term, 0), kLeftStride});
      }
      for (int64_t first = 0; first < outputs.count; first += kChannels) {
        const Span some = outputs.from(first, kChannels);
        transform_tiles<of_output>(grad, patch, some, grads, grads.at(0, 0));
        for (int term = 0; term < kTerms; ++term) {
          multiply_packed({turned.at(term, 0),
                           {grads.at(term, 0), kStride},
                           {sums.at(term, first), kStride},
                           int(channels.count),
                           patch.tiles(),
                           int(some.count),
                           1,
                           i == 0 ? 0.f : 1.f});
        }
      }
    }
  }

  void write(Span channels, FiniteCheck& check) const {
    for (int64_t k = 0; k < outputs.count; k += kTileColumns) {
      for (int64_t first = channels.first; first < channels.end(); first += Filters::kDepth) {
        const Span some = channels.from(first, Filters::kDepth),
                   lanes = outputs.from(k, kTileColumns);
        Filters filters(c.weight, 1, some, lanes);
        for (int i = 0; i < some.count; ++i) {
          for (int lane = 0; lane < lanes.count; lane += kWidth) {
            const int64_t row = k / kChannels * kChannels + first - channels.first + i;
            Floats all{};
            transform<to_filter, 4, 3>(
                [&](int term) { return sums.at(term, row, k % kChannels + lane); },
                [&](int tap, Floats v) HOST_INLINE {
                  all += v;
                  store_vector<float>(filters.at(i, tap, lane), v);
                });
            check.add(all);
          }
        }
        filters.write();
      }
    }
  }

  const Convolution& c;
  const Span outputs{0, c.output.sizes[1]};
  Slab<4> source{c.input, c.sides[0].padding, c.sides[1].padding};
  Slab<2> grad{c.output};
  const Terms inputs{kTiles, kStride}, turned{kChannels, kLeftStride}, grads{kTiles, kStride};
  // A square of input and output channels for each kChannels outputs.
  const Terms sums{ceil_div(outputs.count, kChannels) * kChannels, kStride};
};

}  // namespace
}  // namespace winograd

bool winograd_forward(const Convolution& c, const Operand& bias) {
  return winograd::convolve(c, bias, false);
}

bool winograd_input_gradient(const Convolution& c, const Operand& bias) {
  return winograd::convolve(c, bias, true);
}

bool winograd_weight_gradient(const Convolution& c) {
  if (!winograd::is_faster(c)) return false;
  const Span all{0, c.input.sizes[1]};
  std::atomic<bool> is_finite = true;
  parallel_for(ceil_div(all.count, kWidth), 1, [&](int64_t begin, int64_t end) {
    winograd::GradientSummer summer{c};
    winograd::FiniteCheck check;
    const Span own = all.from(begin * kWidth, (end - begin) * kWidth);
    const int64_t step = own.even_step(winograd::kChannels, kWidth);
    for (int64_t first = own.first; first < own.end(); first += step) {
      summer.sum(own.from(first, step));
      summer.write(own.from(first, step), check);
    }
    if (!check.passes()) is_finite = false;
  });
  return is_finite;
}

}  // namespace host::MYDEV_ISA
