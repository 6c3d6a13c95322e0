// The forward in training. The CPU's kernels for the rest run at the speed of memory.

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "ops/native.h"

namespace mydev {
namespace {

using Normalized = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// `vectors` have a value per channel, or are undefined. Without any of them, the CPU's kernel keeps
// statistics in half precision.
bool can_normalize(const at::Tensor& input, at::TensorList vectors) {
  if (!is_plain_operand(input, input) || !input.is_floating_point() || input.dim() < 2 ||
      !input.is_contiguous() || input.numel() == input.size(1)) {
    return false;
  }
  const at::ScalarType wide = at::toOpMathType(input.scalar_type());
  const auto fits = [&](const at::Tensor& t) {
    return !t.defined() || (is_plain_operand(t, input) && t.scalar_type() == wide && t.dim() == 1 &&
                            t.size(0) == input.size(1) && t.is_contiguous());
  };
  return std::ranges::all_of(vectors, fits) &&
         (wide == input.scalar_type() || std::ranges::any_of(vectors, &at::Tensor::defined));
}

at::Tensor per_channel(const at::Tensor& input) {
  return at::empty({input.size(1)}, input.options().dtype(at::toOpMathType(input.scalar_type())));
}

std::optional<Normalized> batch_norm(const at::Tensor& input, const at::Tensor& weight,
                                     const at::Tensor& bias, const at::Tensor& running_mean,
                                     const at::Tensor& running_var, bool training, double momentum,
                                     double eps) {
  const Kernel kernel(MYDEV_BATCH_NORM_FORWARD, input);
  if (!kernel || !training || running_mean.defined() != running_var.defined() ||
      !can_normalize(input, {weight, bias, running_mean, running_var})) {
    return std::nullopt;
  }
  const at::Tensor output = new_result(input.sizes(), input);
  const auto planes = [](const at::Tensor& t) { return t.view({t.size(0), t.size(1), -1}); };
  const at::Tensor mean = per_channel(input), invstd = per_channel(input);
  if (!kernel.launch({planes(input), weight, bias, running_mean, running_var},
                     {planes(output), mean, invstd, running_mean, running_var},
                     {{.real = momentum}, {.real = eps}})) {
    return std::nullopt;
  }
  return Normalized(output, mean, invstd);
}

MYDEV_NATIVE("native_batch_norm", batch_norm, MYDEV_BATCH_NORM_FORWARD);

}  // namespace
}  // namespace mydev
