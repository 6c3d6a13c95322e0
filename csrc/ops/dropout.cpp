// native_dropout has no generator argument, so its CPU kernel would draw from the CPU's generator.

#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include "ops/native.h"
#include "ops/random.h"

namespace mydev {
namespace {

// In the order of memory.
at::Tensor flat(const at::Tensor& dense) {
  const at::Tensor values = dense.as_strided({dense.numel()}, {1});
  return dense.scalar_type() == at::kBool ? values.view(at::kByte) : values;
}

Maybe masked_scale(const at::Tensor& input, const at::Tensor& mask, double scale) {
  const Kernel kernel(MYDEV_MASKED_SCALE, input);
  if (!kernel || !is_plain_operand(input, input) || !input.is_non_overlapping_and_dense() ||
      mask.scalar_type() != at::kBool || mask.device() != input.device() ||
      mask.sizes() != input.sizes() || mask.strides() != input.strides() || !is_ordinary(scale)) {
    return std::nullopt;
  }
  const at::Tensor output = at::empty_like(input);
  return kernel.launch({flat(input), flat(mask)}, {flat(output)}, {{.real = scale}}) ? Maybe(output)
                                                                                     : std::nullopt;
}

using Dropped = std::tuple<at::Tensor, at::Tensor>;

std::optional<Dropped> dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true) || !(p >= 0 && p < 1)) return std::nullopt;
  const Kernel kernel(MYDEV_RANDOM_MASK, input.device(), at::kLong);
  if (!kernel || input.numel() == 0) return std::nullopt;
  const at::Tensor mask = at::empty_like(input, at::kBool);
  if (!kernel.launch({random_key(input.device(), {})}, {flat(mask)}, {{.real = p}}))
    return std::nullopt;
  const Maybe output = masked_scale(input, mask, 1 / (1 - p));
  return Dropped(output ? *output : input.mul(mask).mul_(1 / (1 - p)), mask);
}

Dropped dropout_by_other_ops(const at::Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

MYDEV_NATIVE("native_dropout", dropout, nullptr, .otherwise = dropout_by_other_ops);
MYDEV_NATIVE("native_dropout_backward", masked_scale, MYDEV_MASKED_SCALE);

}  // namespace
}  // namespace mydev
