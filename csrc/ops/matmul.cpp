#include <ATen/ExpandUtils.h>
#include <ATen/ops/is_set_to_native.h>

#include "ops/native.h"

namespace mydev {
namespace {

bool has_general_kernel() {
  static const bool has = driver_has_kernel(MYDEV_MATMUL);
  return has;
}

const char* kernel_name() {
  return has_general_kernel() ? MYDEV_MATMUL : MYDEV_LARGE_MATMUL;
}

// As [B, M, N], broadcast. A vector is one column if it is `is_column`, and else one row.
Region as_batch(const at::Tensor& tensor, at::IntArrayRef shape, bool is_column,
                Region::Needs needs = Region::Needs::kAll) {
  Region region = region_of(tensor, needs);
  c10::DimVector strides(3, 0);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t place = 3 - is_column - tensor.dim() + dim;
    if (tensor.size(dim) == shape[place]) strides[place] = tensor.stride(dim);
  }
  region.sizes.assign(shape.begin(), shape.end());
  region.strides = std::move(strides);
  return region;
}

// beta * addend + alpha * a @ b, for a matrix and a vector (kDims is 1), two matrices (2) or two
// batches of them (3). `result` may be undefined.
template <int kDims>
Maybe multiply(at::Tensor result, const at::Tensor& a, const at::Tensor& b,
               const at::Tensor& addend = {}, const at::Scalar& beta = 0,
               const at::Scalar& alpha = 1) {
  const Kernel kernel(kernel_name(), a);
  const auto fits = [&](const at::Tensor& t) {
    return is_plain_operand(t, a) && t.dtype() == a.dtype();
  };
  if (!kernel || a.dim() != std::max(kDims, 2) || b.dim() != kDims || !a.is_floating_point() ||
      !fits(a) || !fits(b) || a.size(-1) != b.size(kDims == 3) ||
      (kDims == 3 && a.size(0) != b.size(0)) || !is_ordinary(alpha) || !is_ordinary(beta) ||
      alpha.toDouble() == 0) {
    return std::nullopt;
  }
  constexpr bool kIsColumn = kDims == 1;
  const int64_t batch = kDims == 3 ? a.size(0) : 1, rows = a.size(-2), depth = a.size(-1);
  const int64_t columns = kIsColumn ? 1 : b.size(-1), whole[] = {batch, rows, columns};
  const at::IntArrayRef shape(whole + (kDims != 3), kDims);
  if ((!has_general_kernel() && std::min({rows, depth, columns}) < MYDEV_LARGE_MATMUL_SIDE) ||
      (addend.defined() && !(fits(addend) && at::is_expandable_to(addend.sizes(), shape)))) {
    return std::nullopt;
  }
  if (!result.defined()) {
    result = new_result(shape, a);
  } else if (!fits(result) || result.sizes() != shape || !result.is_non_overlapping_and_dense() ||
             result.is_alias_of(a) || result.is_alias_of(b) ||
             (addend.defined() && result.is_alias_of(addend) &&
              !at::native::is_set_to(result, addend))) {
    return std::nullopt;
  }

  // With a beta of 0, a NaN in the addend must not show.
  const Region operands[] = {as_batch(a, {batch, rows, depth}, false),
                             as_batch(b, {batch, depth, columns}, kIsColumn),
                             beta.toDouble() == 0 ? kAbsent : as_batch(addend, whole, kIsColumn),
                             as_batch(result, whole, kIsColumn, Region::Needs::kNothing)};
  return kernel.launch(operands, 3, {{.real = alpha.toDouble()}, {.real = beta.toDouble()}})
             ? Maybe(result)
             : std::nullopt;
}

// Inductor calls the out= forms.
template <int kDims>
Maybe product_out(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) {
  return multiply<kDims>(out, a, b);
}

template <int kDims>
Maybe add_product_out(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                      const at::Scalar& beta, const at::Scalar& alpha, const at::Tensor& out) {
  return multiply<kDims>(out, a, b, addend, beta, alpha);
}

template <int kDims>
Maybe product(const at::Tensor& a, const at::Tensor& b) {
  return multiply<kDims>({}, a, b);
}

template <int kDims>
Maybe add_product(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                  const at::Scalar& beta, const at::Scalar& alpha) {
  return multiply<kDims>({}, a, b, addend, beta, alpha);
}

template <int kDims>
Maybe add_product_in_place(const at::Tensor& self, const at::Tensor& a, const at::Tensor& b,
                           const at::Scalar& beta, const at::Scalar& alpha) {
  return multiply<kDims>(self, a, b, self, beta, alpha);
}

MYDEV_NATIVE("mm", product<2>, kernel_name());
MYDEV_NATIVE("bmm", product<3>, kernel_name());
MYDEV_NATIVE("addmv", add_product<1>, kernel_name());
MYDEV_NATIVE("addmm", add_product<2>, kernel_name());
MYDEV_NATIVE("baddbmm", add_product<3>, kernel_name());
MYDEV_NATIVE("addmv_", add_product_in_place<1>, kernel_name());
MYDEV_NATIVE("addmm_", add_product_in_place<2>, kernel_name());
MYDEV_NATIVE("baddbmm_", add_product_in_place<3>, kernel_name());
MYDEV_NATIVE("mm.out", product_out<2>, kernel_name());
MYDEV_NATIVE("bmm.out", product_out<3>, kernel_name());
MYDEV_NATIVE("addmm.out", add_product_out<2>, kernel_name());
MYDEV_NATIVE("baddbmm.out", add_product_out<3>, kernel_name());

}  // namespace
}  // namespace mydev
