// scaled_dot_product_attention asks a dispatch stub, not the dispatcher, which implementation to
// use. The CPU's answer leads to the op of its flash kernel, which the driver or the bridge serves.

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "ops/native.h"

namespace mydev {
namespace {

// What both kernels take beside query, key and value.
struct AttentionOptions {
  at::Tensor mask;
  std::array<MydevScalar, 2> scalars;
};

// None unless this is a valid call that kernels can take.
std::optional<AttentionOptions> attention_options(const at::Tensor& query, const at::Tensor& key,
                                                  const at::Tensor& value, double dropout,
                                                  bool is_causal, const at::Tensor& mask,
                                                  std::optional<double> scale) {
  if (!query.is_floating_point() || !are_plain_like(query, {query, key, value}) || dropout != 0 ||
      query.dim() != 4 || key.dim() != 4 || key.sizes() != value.sizes() ||
      key.size(0) != query.size(0) || query.size(1) % key.size(1) != 0 ||
      key.size(3) != query.size(3) || !is_ordinary(scale.value_or(1))) {
    return std::nullopt;
  }
  const std::array shape{query.size(0), query.size(1), query.size(2), key.size(2)};
  if (mask.defined() && (!is_plain_operand(mask, query) || (mask.dim() != 2 && mask.dim() != 4) ||
                         (mask.dtype() != query.dtype() && mask.dtype() != at::kFloat) ||
                         !at::is_expandable_to(mask.sizes(), shape))) {
    return std::nullopt;
  }
  return AttentionOptions{
      mask.defined() ? mask.expand(shape) : mask,
      {{{.real = scale.value_or(1 / std::sqrt(query.size(3)))}, {.integer = is_causal}}}};
}

std::optional<std::tuple<at::Tensor, at::Tensor>> attention(const at::Tensor& query,
                                                            const at::Tensor& key,
                                                            const at::Tensor& value, double dropout,
                                                            bool is_causal, const at::Tensor& mask,
                                                            std::optional<double> scale) {
  const Kernel kernel(MYDEV_ATTENTION_FORWARD, query);
  const auto options = attention_options(query, key, value, dropout, is_causal, mask, scale);
  if (!kernel || !options) return std::nullopt;
  const int64_t heads = query.size(1), length = query.size(2);
  const at::Tensor output = at::empty_like(query);
  const at::Tensor logsumexp =
      at::empty_strided({query.size(0), heads, length}, {heads * length, 1, heads},
                        query.options().dtype(at::toOpMathType(query.scalar_type())));
  if (!kernel.launch({query, key, value, options->mask}, {output, logsumexp}, options->scalars)) {
    return std::nullopt;
  }
  return std::tuple(output, logsumexp);
}

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> attention_backward(
    const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& output, const at::Tensor& logsumexp, double dropout, bool is_causal,
    const at::Tensor& mask, std::optional<double> scale) {
  const Kernel kernel(MYDEV_ATTENTION_BACKWARD, query);
  const auto options = attention_options(query, key, value, dropout, is_causal, mask, scale);
  if (!kernel || !options || !grad.defined() || !are_plain_like(query, {grad, output}) ||
      grad.sizes() != query.sizes() || output.sizes() != query.sizes() ||
      logsumexp.sizes() != query.sizes().slice(0, 3) ||
      logsumexp.scalar_type() != at::toOpMathType(query.scalar_type())) {
    return std::nullopt;
  }
  const auto gradient_of = [](const at::Tensor& x) {
    return at::empty_permuted(x.sizes(), {0, 2, 1, 3}, x.options());
  };
  const at::Tensor grads[] = {gradient_of(query), gradient_of(key), gradient_of(value)};
  if (!kernel.launch({query, key, value, options->mask, output, logsumexp, grad}, grads,
                     options->scalars)) {
    return std::nullopt;
  }
  return std::tuple(grads[0], grads[1], grads[2]);
}

MYDEV_NATIVE("_scaled_dot_product_flash_attention_for_cpu", attention, MYDEV_ATTENTION_FORWARD);
MYDEV_NATIVE("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward,
             MYDEV_ATTENTION_BACKWARD);

MYDEV_KERNELS(PrivateUse1, m) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);
  m.impl("_fused_sdp_choice", TORCH_FN(at::native::_fused_sdp_choice_cpp));
}

}  // namespace
}  // namespace mydev
