// A fused op with its own gradient. torch's is composite.

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include "autograd/node.h"
#include "ops/native.h"

namespace mydev {

struct FusedRmsNorm;

namespace {

using Shape = std::vector<int64_t>;

// The kernels normalise rows, and take the weight as one.
at::Tensor as_rows(const at::Tensor& tensor, const Shape& shape) {
  return tensor.defined() ? tensor.reshape({-1, c10::multiply_integers(shape)}) : tensor;
}

at::Tensor as_vector(const at::Tensor& weight) {
  return weight.defined() ? weight.flatten() : weight;
}

at::Tensor contiguous_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

std::optional<Saving<at::Tensor>> rms_norm(const at::Tensor& input, const Shape& shape,
                                           const at::Tensor& weight, std::optional<double> eps) {
  const Kernel kernel(MYDEV_RMS_NORM_FORWARD, input);
  const bool input_fits = is_plain_operand(input, input) && input.is_floating_point() &&
                          !shape.empty() && shape.size() <= input.sizes().size() &&
                          input.sizes().slice(input.dim() - shape.size()) == shape &&
                          // torch keeps a channels-last layout, and the kernel writes rows.
                          input.suggest_memory_format() == at::MemoryFormat::Contiguous;
  const bool weight_fits =
      !weight.defined() || (are_plain_like(input, {weight}) && weight.sizes() == shape);
  if (!kernel || !input_fits || !weight_fits) return std::nullopt;

  const at::Tensor rows = as_rows(input, shape), output = contiguous_like(input);
  const at::ScalarType wide = at::toOpMathType(rows.scalar_type());
  const at::Tensor scale = at::empty({rows.size(0)}, rows.options().dtype(wide));
  const MydevScalar epsilon{.real = eps.value_or(wide == at::kDouble ? DBL_EPSILON : FLT_EPSILON)};
  if (!kernel.launch({rows, as_vector(weight)}, {as_rows(output, shape), scale}, epsilon))
    return std::nullopt;
  return Saving{output, {scale}};
}

std::optional<Tensors> rms_norm_backward(const Backward& call, const at::Tensor& input,
                                         const Shape& shape, const at::Tensor& weight,
                                         std::optional<double>) {
  const at::Tensor grad_input = call.wanted[0] ? contiguous_like(input) : at::Tensor();
  const at::Tensor grad_weight = call.wanted[1] ? contiguous_like(weight) : at::Tensor();
  const bool is_launched = Kernel(MYDEV_RMS_NORM_BACKWARD, input)
                               .launch({as_rows(input, shape), as_vector(weight),
                                        as_rows(call.grads[0], shape), call.saved[0]},
                                       {as_rows(grad_input, shape), as_vector(grad_weight)});
  if (!is_launched) return std::nullopt;
  return Tensors{grad_input, grad_weight};
}

MYDEV_NATIVE("rms_norm", rms_norm, MYDEV_RMS_NORM_FORWARD, .backward = rms_norm_backward,
             .node = node<FusedRmsNorm>);

}  // namespace
}  // namespace mydev
