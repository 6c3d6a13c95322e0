// Convolutions, as matrix products in the workspace. For some samples at a time, each group has
//
//   outputs [K, samples * o...] = weights [K, C * r...] @ patches [C * r..., samples * o...]

#include <algorithm>
#include <array>

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

constexpr int64_t kMostPatchValues = 8 << 20;  // Unless one sample has more.

// Always of three spatial dimensions. kGeometry has the same struct.
struct Geometry {
  int64_t taps[3] = {1, 1, 1}, places[3] = {1, 1, 1};  // The weight's sizes, and the output's.
  int64_t stride[3] = {1, 1, 1}, padding[3] = {}, dilation[3] = {1, 1, 1};
};

const std::string kGeometry = R"(
typedef struct {
  long taps[3], places[3], stride[3], padding[3], dilation[3];
} Geometry;

// Splits off the last digit of `number`.
long take(long* number, long base) {
  const long rest = *number / base, digit = *number - rest * base;
  *number = rest;
  return digit;
}
)";

// The image is [N, C, D, H, W]. One work-item per line of the patches.
const std::string kUnfold = kGeometry + R"(
KERNEL(IN(T, image), OUT(T, patches), long count, Geometry g) {
  EACH(count);
  patches += patches_view.offset + i * g.places[2];
  long rest = i, at[3] = {0, 0, 0};
  for (int side = 1; side >= 0; --side) at[side] = take(&rest, g.places[side]) * g.stride[side];
  long first = image_view.offset + take(&rest, image_view.sizes[0]) * image_view.strides[0];
  for (int side = 2; side >= 0; --side) at[side] += take(&rest, g.taps[side]) * g.dilation[side] - g.padding[side];
  first += rest * image_view.strides[1] + at[0] * image_view.strides[2] + at[1] * image_view.strides[3];
  const bool has_line = at[0] >= 0 && at[0] < image_view.sizes[2] && at[1] >= 0 && at[1] < image_view.sizes[3];
  for (long j = 0, x = at[2]; j < g.places[2]; ++j, x += g.stride[2]) {
    patches[j] = has_line && x >= 0 && x < image_view.sizes[4] ? image[first + x * image_view.strides[4]] : 0;
  }
}
)";

// One work-item per value of the image, which collects from the patches that hold it.
const std::string kFold = kGeometry + R"(
#define EACH_TAP(tap, place, side)                                                      \
  for (long tap = 0, reach = at[side] + g.padding[side], place; tap < g.taps[side] && reach >= 0; \
       ++tap, reach -= g.dilation[side])                                                \
    if ((place = reach / g.stride[side]) < g.places[side] && place * g.stride[side] == reach)
KERNEL(OUT(T, image), IN(T, patches), long count, Geometry g, IN(T, bias)) {
  EACH(count);
  long rest = i, at[3];
  for (int side = 2; side >= 0; --side) at[side] = take(&rest, image_view.sizes[2 + side]);
  const long channel = take(&rest, image_view.sizes[1]);
  T sum = bias_view.dtype ? AT(bias, channel) : 0;
  EACH_TAP(a, z, 0) EACH_TAP(b, y, 1) EACH_TAP(c, x, 2) {
    const long row = ((channel * g.taps[0] + a) * g.taps[1] + b) * g.taps[2] + c;
    const long plane = (row * image_view.sizes[0] + rest) * g.places[0] + z;
    sum += patches[patches_view.offset + (plane * g.places[1] + y) * g.places[2] + x];
  }
  AT(image, i) = sum;
}
)";

// Leading spatial dimensions of size 1 make it [N, C, D, H, W].
Operand in_three_dims(Operand operand) {
  for (; operand.ndim < 5; ++operand.ndim) {
    std::shift_right(operand.sizes + 2, operand.sizes + 5, 1);
    std::shift_right(operand.strides + 2, operand.strides + 5, 1);
    operand.sizes[2] = 1;
  }
  return operand;
}

enum class Wanted { kOutput, kInput, kWeight };

class Convolution {
 public:
  Convolution(Call& call, Wanted wanted) : call_(call), wanted_(wanted), groups_(call.integer(0)) {
    const std::vector<Operand>& all = call.operands;
    input_ = in_three_dims(wanted == Wanted::kInput ? all[3] : all[0]);
    weight_ = in_three_dims(wanted == Wanted::kWeight ? all[2] : all[1]);
    output_ = in_three_dims(wanted == Wanted::kOutput ? all[3] : all[wanted == Wanted::kWeight]);
    if (wanted != Wanted::kWeight) bias_ = all[2];
    for (int side = 5 - all[0].ndim, next = 1; side < 3; ++side) {
      geometry_.taps[side] = weight_.sizes[2 + side];
      geometry_.places[side] = output_.sizes[2 + side];
      for (int64_t* option : {geometry_.stride, geometry_.padding, geometry_.dilation})
        option[side] = call.integer(next++);
    }
    rows_ = weight_.sizes[0] / groups_;
    depth_ = weight_.count() / weight_.sizes[0];
    area_ = output_.count() / output_.sizes[0] / output_.sizes[1];
    step_ = std::clamp<int64_t>(kMostPatchValues / (groups_ * std::max(depth_, rows_) * area_), 1,
                                input_.sizes[0]);
    weights_at_ = call.workspace;
    call.scratch(call.dtype, {groups_, rows_, depth_});
    patches_at_ = call.workspace;
    call.scratch(call.dtype, {groups_, depth_, step_ * area_});
    outputs_at_ = call.workspace;
    call.scratch(call.dtype, {groups_, rows_, step_ * area_});
  }

  void run() const {
    const Operand dense_weight(weights_at_, call_.dtype, weight_.shape());
    if (wanted_ != Wanted::kWeight) copy(weight_, dense_weight);
    for (int64_t first = 0; first < input_.sizes[0]; first += step_) {
      run_samples(first, std::min(step_, input_.sizes[0] - first));
    }
    if (wanted_ == Wanted::kWeight) copy(dense_weight, weight_);
  }

 private:
  void run_samples(int64_t first, int64_t count) const {
    const Operand input = input_.narrowed(0, first, count),
                  output = output_.narrowed(0, first, count).transposed(0, 1);
    const Operand weights(weights_at_, call_.dtype, {groups_, rows_, depth_});
    const Operand patches(patches_at_, call_.dtype, {groups_, depth_, count * area_});
    const Operand outputs(outputs_at_, call_.dtype, {groups_, rows_, count * area_});
    const Operand dense_output(outputs_at_, call_.dtype, output.shape());
    if (wanted_ != Wanted::kOutput) copy(output, dense_output);
    if (wanted_ != Wanted::kInput) {
      const int64_t lines = patches.count() / geometry_.places[2];
      call_.run(kUnfold, groups_for(lines), {input, patches, lines, Argument::of(geometry_)});
    }

    if (wanted_ == Wanted::kWeight) {
      multiply(outputs, patches.transposed(1, 2), first == 0 ? Operand() : weights, weights);
    } else if (wanted_ == Wanted::kInput) {
      multiply(weights.transposed(1, 2), outputs, {}, patches);
      call_.run(kFold, groups_for(input.count()),
                {input, patches, input.count(), Argument::of(geometry_), bias_});
    } else {
      multiply(weights, patches, bias_ ? bias_like(outputs) : Operand(), outputs);
      copy(dense_output, output);
    }
  }

  Operand bias_like(Operand outputs) const {
    outputs.buffer = bias_.buffer;
    outputs.offset = bias_.offset;
    std::ranges::copy(std::array{rows_ * bias_.strides[0], bias_.strides[0], int64_t{0}},
                      outputs.strides);
    return outputs;
  }

  void copy(const Operand& from, const Operand& to) const {
    call_.run_kernel(MYDEV_COPY, call_.dtype == MYDEV_FLOAT64 ? MYDEV_INT64 : MYDEV_INT32,
                     {from, to});
  }

  void multiply(const Operand& a, const Operand& b, const Operand& addend,
                const Operand& result) const {
    call_.run_kernel(MYDEV_MATMUL, call_.dtype, {a, b, addend, result}, {{.real = 1}, {.real = 1}});
  }

  const Call& call_;
  const Wanted wanted_;
  Operand input_, weight_, output_, bias_;
  Geometry geometry_;
  int64_t groups_, rows_, depth_, area_, step_;
  MydevPtr weights_at_, patches_at_, outputs_at_;
};

Offer convolution(const char* name, Wanted wanted) {
  return {name, kFloats, [=](Call& call) { Convolution(call, wanted).run(); },
          [=](Call& call) { Convolution{call, wanted}; }};
}

const Offer kConvolutions[] = {
    convolution(MYDEV_CONVOLUTION, Wanted::kOutput),
    convolution(MYDEV_CONVOLUTION_INPUT_GRADIENT, Wanted::kInput),
    convolution(MYDEV_CONVOLUTION_WEIGHT_GRADIENT, Wanted::kWeight),
};

}  // namespace
}  // namespace opencl
