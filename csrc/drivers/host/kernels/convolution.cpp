// Each of the three is a product with a View of windows, which is never built in memory. See
// Note [Every product is one product].

#include "drivers/host/kernels/convolution.h"

#include <list>
#include <numeric>

#include "driver/mydev_kernels.h"

namespace host::MYDEV_ISA {
namespace {

// In one dimension, tap t of position p reads the source at first + p * step + t * reach.
struct Slide {
  int64_t positions, step, taps, reach, first, source_size;
  int64_t first_tap = 0, tap_step = 1;  // Which of the weight's taps these are.

  bool is_inside(int64_t position, int64_t tap) const {
    const int64_t index = first + position * step + tap * reach;
    return index >= 0 && index < source_size;
  }

  // On a small image, the taps at either end may meet nothing but padding.
  Slide trimmed() const {
    const auto is_idle = [&](int64_t tap) {
      const int64_t lowest = first + tap * reach;
      return lowest >= source_size || lowest + (positions - 1) * step < 0;
    };
    int64_t begin = 0, end = taps;
    while (begin < end && is_idle(begin)) ++begin;
    while (begin < end && is_idle(end - 1)) --end;
    return {positions,
            step,
            end - begin,
            reach,
            first + begin * reach,
            source_size,
            first_tap + begin * tap_step,
            tap_step};
  }
};
using Slides = std::vector<Slide>;

// Channels and taps, in the order that the weight has them in memory.
template <class TapDim>
Axis depth_of(const Convolution& c, Axis::Dim channels, const TapDim& tap_dim) {
  const bool are_last = c.weight.strides[1] == 1 && c.input.strides[1] == 1;
  Axis axis;
  if (!are_last) axis.add(channels);
  for (size_t i = 0; i < c.sides.size(); ++i) axis.add(tap_dim(i));
  if (are_last) axis.add(channels);
  return axis;
}

// A row for each channel of a group and tap, and a column for each image and position.
class Windows {
 public:
  Windows(const Convolution& c, const Operand& source, const Slides& slides)
      : group_stride_(source.sizes[1] / c.groups * source.strides[1]) {
    Axis columns(source.sizes[0], source.strides[0]);
    std::vector<Axis::Dim> taps;
    int64_t origin = 0;
    for (size_t i = 0; i < slides.size(); ++i) {
      const Slide& slide = slides[i];
      const int64_t stride = source.strides[2 + i];
      const auto [of_taps, of_positions] = flag_padding(slide);
      taps.push_back({slide.taps, slide.reach * stride, of_taps});
      columns.add({slide.positions, slide.step * stride, of_positions});
      origin += slide.first * stride;
    }
    const Axis::Dim channels{source.sizes[1] / c.groups, source.strides[1]};
    view_ = {source, origin, depth_of(c, channels, [&](size_t i) { return taps[i]; }), columns};
  }

  View of_group(int64_t group) const { return view_.moved(group * group_stride_); }

 private:
  // Each tap gets a flag, which a position has too if the tap falls outside the source there.
  std::pair<const uint32_t*, const uint32_t*> flag_padding(const Slide& slide) {
    const int64_t last = slide.positions - 1, last_tap = slide.taps - 1;
    if (slide.is_inside(0, 0) && slide.is_inside(0, last_tap) && slide.is_inside(last, 0) &&
        slide.is_inside(last, last_tap)) {
      return {};
    }
    uint32_t* const of_taps = flags_.emplace_back(slide.taps + slide.positions).data();
    uint32_t* const of_positions = of_taps + slide.taps;
    for (int64_t tap = 0; tap < slide.taps; ++tap) {
      of_taps[tap] = 1u << bits_used_++;
      for (int64_t p = 0; p <= last; ++p)
        of_positions[p] |= slide.is_inside(p, tap) ? 0 : of_taps[tap];
    }
    return {of_taps, of_positions};
  }

  int64_t group_stride_;
  std::list<std::vector<uint32_t>> flags_;
  int bits_used_ = 0;
  View view_;
};

// A row for each output channel of the first group, or if `by_input` for each input channel.
View weight_view(const Convolution& c, const Slides& slides, bool by_input) {
  const Dims& strides = c.weight.strides;
  Axis::Dim rows{c.weight.sizes[0] / c.groups, strides[0]}, channels{c.weight.sizes[1], strides[1]};
  if (by_input) std::swap(rows, channels);
  int64_t origin = 0;
  for (size_t i = 0; i < slides.size(); ++i) origin += slides[i].first_tap * strides[2 + i];
  return {c.weight, origin, Axis().add(rows), depth_of(c, channels, [&](size_t i) {
            return Axis::Dim{slides[i].taps, slides[i].tap_step * strides[2 + i]};
          })};
}

// A row for each channel of the first group, and a column for each image and position.
View image_view(const Convolution& c, const Operand& image) {
  return {image,
          0,
          {image.sizes[1] / c.groups, image.strides[1]},
          Axis(image.sizes[0], image.strides[0]).add_all(image, 2)};
}

// The stride of a group, in an operand whose dimension `dim` holds the channels of all groups.
int64_t group_stride(const Convolution& c, const Operand& operand, int dim) {
  return operand.sizes[dim] / c.groups * operand.strides[dim];
}

// target = weight @ windows + bias, where `result` is the target's View for the first group.
void slide_over(const Convolution& c, const Operand& source, Slides slides, bool by_input,
                const Operand& bias, const Operand& target, const View& result) {
  for (Slide& slide : slides) slide = slide.trimmed();
  const int64_t rows = result.rows.size, columns = result.columns.size;
  const View addend(bias, 0, {rows, bias.strides[0]}, {columns, 0});
  const auto for_groups = [&](const auto& factors) {
    multiply_all(c.groups, [&](int64_t group) {
      const auto [a, b] = factors(group);
      return Product{a, b, addend.moved(group * group_stride(c, bias, 0)),
                     result.moved(group * group_stride(c, target, 1))};
    });
  };
  if (std::ranges::any_of(slides, [](const Slide& slide) { return slide.taps == 0; })) {
    float nothing = 0;
    const Operand zero{reinterpret_cast<char*>(&nothing), MYDEV_FLOAT32, {}, {}};
    const std::pair zeros(View(zero, 0, {rows, 0}, {1, 0}), View(zero, 0, {1, 0}, {columns, 0}));
    return for_groups([&](int64_t) { return zeros; });
  }
  const Windows windows(c, source, slides);
  const View weight = weight_view(c, slides, by_input);
  for_groups([&](int64_t group) {
    return std::pair(weight.moved(group * group_stride(c, c.weight, 0)), windows.of_group(group));
  });
}

Slides forward_slides(const Convolution& c) {
  Slides slides;
  for (const Convolution::Side& side : c.sides) {
    slides.push_back(
        {side.output, side.stride, side.taps, side.dilation, -side.padding, side.input});
  }
  return slides;
}

void convolution(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const Convolution c(operands[0], operands[1], operands[3], arguments.scalars);
  if (is_depthwise(c.weight.sizes, c.groups)) return depthwise_forward(c, operands[2]);
  if (winograd_forward(c, operands[2])) return;
  slide_over(c, c.input, forward_slides(c), false, operands[2], c.output, image_view(c, c.output));
}

// The inputs whose index leaves this remainder by the stride all meet the same taps.
Slide backward_slide(const Convolution::Side& side, int64_t remainder) {
  const int64_t tap_step = side.stride / std::gcd(side.stride, side.dilation);
  const auto distance = [&](int64_t tap) { return remainder + side.padding - tap * side.dilation; };
  int64_t tap = 0;
  while (tap < side.taps && distance(tap) % side.stride != 0) ++tap;
  return {.positions = ceil_div(side.input - remainder, side.stride),
          .step = 1,
          .taps = ceil_div(side.taps - tap, tap_step),
          .reach = -tap_step * side.dilation / side.stride,
          .first = distance(tap) / side.stride,
          .source_size = side.output,
          .first_tap = tap,
          .tap_step = tap_step};
}

void input_gradient(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const Convolution c(operands[3], operands[1], operands[0], arguments.scalars);
  if (is_depthwise(c.weight.sizes, c.groups)) return depthwise_input_gradient(c, operands[2]);
  if (winograd_input_gradient(c, operands[2])) return;

  const auto remainders = [](const Convolution::Side& side) {
    return std::min(side.stride, side.input);
  };
  int64_t phases = 1;
  for (const Convolution::Side& side : c.sides) phases *= remainders(side);
  for (int64_t phase = 0; phase < phases; ++phase) {
    View result = image_view(c, c.input);
    result.columns = {c.input.sizes[0], c.input.strides[0]};
    Slides slides;
    int64_t rest = phase;
    for (const Convolution::Side& side : c.sides) {
      const int64_t remainder = rest % remainders(side),
                    stride = c.input.strides[2 + slides.size()];
      rest /= remainders(side);
      slides.push_back(backward_slide(side, remainder));
      result.columns.add({slides.back().positions, side.stride * stride});
      result.origin += remainder * stride;
    }
    slide_over(c, c.output, slides, true, operands[2], c.input, result);
  }
}

void weight_gradient(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const Convolution c(operands[0], operands[2], operands[1], arguments.scalars);
  if (is_depthwise(c.weight.sizes, c.groups)) return depthwise_weight_gradient(c);
  if (winograd_weight_gradient(c)) return;

  const Slides slides = forward_slides(c);
  const Windows windows(c, c.input, slides);
  const View grad = image_view(c, c.output), result = weight_view(c, slides, false);
  multiply_all(c.groups, [&](int64_t group) {
    return Product{grad.moved(group * group_stride(c, c.output, 1)),
                   windows.of_group(group).transposed(),
                   {},
                   result.moved(group * group_stride(c, c.weight, 0))};
  });
}

enum class Pass { kForward, kInputGradient, kWeightGradient };

const MydevOperand& weight_of(const MydevOperand* operands, Pass pass) {
  return operands[pass == Pass::kWeightGradient ? 2 : 1];
}

// For the taps that may meet padding. For the input's gradient, any may.
template <Pass kPass>
bool has_flags_enough(const MydevOperand* operands, const MydevScalar* scalars) {
  const MydevOperand& weight = weight_of(operands, kPass);
  int64_t needed = 0;
  for (int dim = 2; dim < weight.ndim; ++dim) {
    const MydevScalar* own = scalars + 1 + 3 * (dim - 2);
    const int64_t tap_step = own[0].integer / std::gcd(own[0].integer, own[2].integer);
    needed += kPass == Pass::kInputGradient ? ceil_div(weight.sizes[dim], tap_step)
                                            : (own[1].integer != 0) * weight.sizes[dim];
  }
  return needed <= kFlagBits || is_depthwise(weight.sizes, scalars[0].integer);
}

// oneDNN is faster where a window would be copied for only a few channels of the result, and for
// narrow groups that are few or have their channels last.
template <Pass kPass>
bool has_channels_enough(const MydevOperand* operands, const MydevScalar* scalars) {
  const MydevOperand &image = operands[0], &weight = weight_of(operands, kPass);
  if (const int64_t groups = scalars[0].integer; groups > 1) {
    const bool are_last = image.strides[1] == 1 && image.strides[image.ndim - 1] != 1;
    return weight.sizes[1] >= 16 || (groups >= 8 && !are_last);
  }
  const bool has_windows = std::any_of(weight.sizes + 2, weight.sizes + weight.ndim,
                                       [](int64_t taps) { return taps > 1; });
  return kPass == Pass::kWeightGradient || !has_windows ||
         weight.sizes[kPass == Pass::kInputGradient] >= 16;
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_CONVOLUTION, .run = convolution,
                           .is_worthwhile = has_channels_enough<Pass::kForward>,
                           .can_take = has_flags_enough<Pass::kForward>, .multiplies = true);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_CONVOLUTION_INPUT_GRADIENT, .run = input_gradient,
                           .is_worthwhile = has_channels_enough<Pass::kInputGradient>,
                           .can_take = has_flags_enough<Pass::kInputGradient>, .multiplies = true);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_CONVOLUTION_WEIGHT_GRADIENT, .run = weight_gradient,
                           .is_worthwhile = has_channels_enough<Pass::kWeightGradient>,
                           .can_take = has_flags_enough<Pass::kWeightGradient>, .multiplies = true);

}  // namespace
}  // namespace host::MYDEV_ISA
