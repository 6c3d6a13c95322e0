// In training. With fixed statistics it is one pass, and the CPU's kernel is as fast.

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "ops/native.h"

namespace mydev {
namespace {

using Normalized = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// `vectors` have a value per channel, or are undefined. Without any of them, the CPU's kernel keeps
// statistics in half precision.
bool can_normalize(const at::Tensor& input, at::TensorList vectors) {
  if (!is_plain_operand(input, input) || !input.is_floating_point() || input.dim() < 2 ||
      input.dim() > 5 || input.numel() == input.size(1)) {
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
  const at::Tensor output = at::empty_like(
      input, input.is_contiguous() ? at::MemoryFormat::Contiguous : input.suggest_memory_format());
  const at::Tensor mean = per_channel(input), invstd = per_channel(input);
  if (!kernel.launch({input, weight, bias, running_mean, running_var},
                     {output, mean, invstd, running_mean, running_var},
                     {{.real = momentum}, {.real = eps}})) {
    return std::nullopt;
  }
  return Normalized(output, mean, invstd);
}

std::optional<Normalized> batch_norm_backward(const at::Tensor& grad, const at::Tensor& input,
                                              const at::Tensor& weight, const at::Tensor&,
                                              const at::Tensor&, const at::Tensor& mean,
                                              const at::Tensor& invstd, bool training, double,
                                              std::array<bool, 3> wanted) {
  const Kernel kernel(MYDEV_BATCH_NORM_BACKWARD, input);
  if (!kernel || !training || !mean.defined() || !invstd.defined() ||
      !can_normalize(input, {weight, mean, invstd}) || !are_plain_like(input, {grad}) ||
      grad.sizes() != input.sizes()) {
    return std::nullopt;
  }
  const at::Tensor grads[] = {
      wanted[0] ? at::empty_like(input, input.suggest_memory_format()) : at::Tensor(),
      wanted[1] ? per_channel(input) : at::Tensor(), wanted[2] ? per_channel(input) : at::Tensor()};
  if (!kernel.launch({input, weight, grad, mean, invstd}, grads)) return std::nullopt;
  return Normalized(grads[0], grads[1], grads[2]);
}

MYDEV_NATIVE("native_batch_norm", batch_norm, MYDEV_BATCH_NORM_FORWARD);
MYDEV_NATIVE("native_batch_norm_backward", batch_norm_backward, MYDEV_BATCH_NORM_BACKWARD);

}  // namespace
}  // namespace mydev
