#include <ATen/ops/empty.h>

#include "ops/native.h"

namespace mydev {
namespace {

using Pooled = std::tuple<at::Tensor, at::Tensor>;
using Sides = std::vector<int64_t>;  // One number for both H and W, or one for each.

struct Pooling {
  at::DimVector shape;                         // Of the output.
  c10::SmallVector<MydevScalar, 8> scalars{};  // Window, stride and padding.
};

// None unless this is a valid call that kernels can take.
std::optional<Pooling> pooling_of(const at::Tensor& input, const Sides& windows,
                                  const Sides& strides, const Sides& paddings, bool ceil_mode) {
  if (!is_plain_operand(input, input) || !input.is_floating_point() || input.dim() < 3 ||
      input.dim() > 4 || !input.is_contiguous() ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous) {
    return std::nullopt;
  }
  Pooling pooling{at::DimVector(input.sizes())};
  auto& [shape, scalars] = pooling;
  for (const Sides* option : {&windows, strides.empty() ? &windows : &strides, &paddings}) {
    if (option->empty() || option->size() > 2) return std::nullopt;
    scalars.append({{.integer = option->front()}, {.integer = option->back()}});
  }
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t window = scalars[axis].integer, stride = scalars[2 + axis].integer;
    const int64_t padding = scalars[4 + axis].integer;
    int64_t& size = shape[shape.size() - 2 + axis];
    if (window < 1 || window > 64 || stride < 1 || stride > size || padding < 0 ||
        padding > window / 2 || size + 2 * padding < window || size >= 1 << 15) {
      return std::nullopt;
    }
    const int64_t last = (size + 2 * padding - window + (ceil_mode ? stride - 1 : 0)) / stride;
    size = last * stride < size + padding ? last + 1 : last;  // No window starts in the padding.
  }
  return pooling;
}

at::Tensor as_planes(const at::Tensor& tensor) {
  return tensor.view({-1, tensor.size(-2), tensor.size(-1)});
}

std::optional<Pooled> max_pool2d(const at::Tensor& input, const Sides& windows,
                                 const Sides& strides, const Sides& paddings,
                                 const Sides& dilations, bool ceil_mode) {
  const Kernel kernel(MYDEV_MAX_POOL2D, input);
  const auto pooling = pooling_of(input, windows, strides, paddings, ceil_mode);
  if (!kernel || !pooling || (dilations != Sides{1} && dilations != Sides{1, 1}))
    return std::nullopt;
  const at::Tensor output = new_result(pooling->shape, input);
  const at::Tensor indices = at::empty(pooling->shape, input.options().dtype(at::kLong));
  if (!kernel.launch({as_planes(input)}, {as_planes(output), as_planes(indices)}, pooling->scalars))
    return std::nullopt;
  return Pooled(output, indices);
}

// The forward if `grad` is undefined.
Maybe avg_pool2d_backward(const at::Tensor& grad, const at::Tensor& input, const Sides& windows,
                          const Sides& strides, const Sides& paddings, bool ceil_mode,
                          bool counts_padding, std::optional<int64_t> divisor) {
  auto pooling = pooling_of(input, windows, strides, paddings, ceil_mode);
  if (!pooling || divisor == 0 || !are_plain_like(input, {grad}) ||
      (grad.defined() && grad.sizes() != at::IntArrayRef(pooling->shape))) {
    return std::nullopt;
  }
  pooling->scalars.append({{.integer = counts_padding}, {.integer = divisor.value_or(0)}});
  const at::Tensor from = grad.defined() ? grad.contiguous() : input;
  const at::Tensor to =
      new_result(grad.defined() ? input.sizes() : at::IntArrayRef(pooling->shape), input);
  const Kernel kernel(grad.defined() ? MYDEV_AVG_POOL2D_BACKWARD : MYDEV_AVG_POOL2D_FORWARD, input);
  return kernel.launch({as_planes(from)}, {as_planes(to)}, pooling->scalars) ? Maybe(to)
                                                                             : std::nullopt;
}

Maybe avg_pool2d(const at::Tensor& input, const Sides& windows, const Sides& strides,
                 const Sides& paddings, bool ceil_mode, bool counts_padding,
                 std::optional<int64_t> divisor) {
  return avg_pool2d_backward({}, input, windows, strides, paddings, ceil_mode, counts_padding,
                             divisor);
}

MYDEV_NATIVE("max_pool2d_with_indices", max_pool2d, MYDEV_MAX_POOL2D);
MYDEV_NATIVE("avg_pool2d", avg_pool2d, MYDEV_AVG_POOL2D_FORWARD);
MYDEV_NATIVE("avg_pool2d_backward", avg_pool2d_backward, MYDEV_AVG_POOL2D_BACKWARD);

}  // namespace
}  // namespace mydev
