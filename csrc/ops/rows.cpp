// Ops along one dimension. Their kernels get that dimension last.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "ops/native.h"

namespace mydev {
namespace {

bool has_rows(const at::Tensor& self, int64_t dim) {
  return is_plain_operand(self, self) && dim >= -self.dim() && dim < self.dim();
}

bool launch_on_rows(const char* name, int64_t dim, Tensors inputs, Tensors outputs,
                    Scalars scalars = {}) {
  for (Tensors* operands : {&inputs, &outputs}) {
    for (at::Tensor& operand : *operands) operand = operand.movedim(dim, -1);
  }
  return Kernel(name, inputs[0]).launch(inputs, outputs, scalars);
}

template <bool kIsMax>
Maybe place_of_extreme(const at::Tensor& self, std::optional<int64_t> dim, bool keepdim) {
  if (!dim || !has_rows(self, *dim) || self.scalar_type() == at::kBool) return std::nullopt;
  const at::Tensor rows = self.movedim(*dim, -1);
  at::DimVector shape(rows.sizes());
  shape.pop_back();
  const at::Tensor places = at::empty(shape, self.options().dtype(at::kLong));
  if (!Kernel(kIsMax ? MYDEV_ARGMAX : MYDEV_ARGMIN, self).launch({rows}, {places}))
    return std::nullopt;
  return keepdim ? places.unsqueeze_(*dim) : places;
}

Maybe running_sum(const at::Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype) {
  const at::ScalarType summed = self.is_floating_point() ? self.scalar_type() : at::kLong;
  if (!has_rows(self, dim) || self.scalar_type() != summed || dtype.value_or(summed) != summed)
    return std::nullopt;
  const at::Tensor sums = new_result(self.sizes(), self);
  return launch_on_rows(MYDEV_CUMSUM, dim, {self}, {sums}) ? Maybe(sums) : std::nullopt;
}

std::optional<std::tuple<at::Tensor, at::Tensor>> sort_rows(const at::Tensor& self,
                                                            std::optional<bool> stable, int64_t dim,
                                                            bool descending) {
  if (!has_rows(self, dim) || !stable) return std::nullopt;
  const at::Tensor values = at::empty_like(self), indices = at::empty_like(self, at::kLong);
  if (!launch_on_rows(MYDEV_SORT, dim, {self}, {values, indices}, {{.integer = descending}}))
    return std::nullopt;
  return std::tuple(values, indices);
}

template <bool kIsLog>
Maybe softmax_rows(const at::Tensor& self, int64_t dim, bool half_to_float) {
  if (!has_rows(self, dim) || !self.is_floating_point() || half_to_float) return std::nullopt;
  const at::Tensor output = new_result(self.sizes(), self);
  return launch_on_rows(MYDEV_SOFTMAX_FORWARD, dim, {self}, {output}, {{.integer = kIsLog}})
             ? Maybe(output)
             : std::nullopt;
}

template <bool kIsLog>
Maybe softmax_rows_backward(const at::Tensor& grad, const at::Tensor& output, int64_t dim,
                            at::ScalarType input_dtype) {
  if (!has_rows(grad, dim) || !grad.is_floating_point() || !are_plain_like(grad, {output}) ||
      output.sizes() != grad.sizes() || input_dtype != grad.scalar_type()) {
    return std::nullopt;
  }
  const at::Tensor grad_input = new_result(grad.sizes(), grad);
  return launch_on_rows(MYDEV_SOFTMAX_BACKWARD, dim, {grad, output}, {grad_input},
                        {{.integer = kIsLog}})
             ? Maybe(grad_input)
             : std::nullopt;
}

MYDEV_NATIVE("argmax", place_of_extreme<true>, MYDEV_ARGMAX);
MYDEV_NATIVE("argmin", place_of_extreme<false>, MYDEV_ARGMIN);
MYDEV_NATIVE("cumsum", running_sum, MYDEV_CUMSUM);
MYDEV_NATIVE("sort.stable", sort_rows, MYDEV_SORT);
MYDEV_NATIVE("_softmax", softmax_rows<false>, MYDEV_SOFTMAX_FORWARD);
MYDEV_NATIVE("_log_softmax", softmax_rows<true>, MYDEV_SOFTMAX_FORWARD);
MYDEV_NATIVE("_softmax_backward_data", softmax_rows_backward<false>, MYDEV_SOFTMAX_BACKWARD);
MYDEV_NATIVE("_log_softmax_backward_data", softmax_rows_backward<true>, MYDEV_SOFTMAX_BACKWARD);

}  // namespace
}  // namespace mydev
