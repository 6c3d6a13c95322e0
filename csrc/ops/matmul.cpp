#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>

#include "driver/mydev_kernels.h"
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

// Large is where copying the operands into panels costs little, also in each thread's share, or
// where the result is wide and the threads each copy their own part of b.
bool is_worth_asking(const at::Tensor& a, const at::Tensor& b) {
  if (has_general_kernel()) return true;
  const int64_t rows = a.size(-2), depth = a.size(-1), columns = b.size(-1);
  const int64_t threads = std::max(2, at::get_num_threads());
  const bool is_large =
      std::min({rows, depth, columns}) >= 256 && std::max(rows, columns) >= 128 * threads;
  const bool is_wide = std::min(rows, depth) >= 32 && columns >= std::max(2 * rows, 128 * threads);
  return is_large || (is_wide && rows * depth * columns >= threads << 21);
}

// beta * addend + alpha * a @ b, for matrices (ndim 2) or batches of them (3). `result` may be
// undefined.
Maybe multiply(int64_t ndim, at::Tensor result, const at::Tensor& a, const at::Tensor& b,
               const at::Tensor& addend = {}, const at::Scalar& beta = 0,
               const at::Scalar& alpha = 1) {
  if (a.dim() != ndim || b.dim() != ndim || !is_worth_asking(a, b)) return std::nullopt;
  const Kernel kernel(kernel_name(), a);
  const auto fits = [&](const at::Tensor& t) {
    return is_plain_operand(t, a) && t.dtype() == a.dtype();
  };
  if (!kernel || !a.is_floating_point() || !fits(a) || !fits(b) || a.size(-1) != b.size(-2) ||
      (ndim == 3 && a.size(0) != b.size(0)) || !is_ordinary(alpha) || !is_ordinary(beta) ||
      alpha.toDouble() == 0) {
    return std::nullopt;
  }
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  if (addend.defined() && !(fits(addend) && at::is_expandable_to(addend.sizes(), shape))) {
    return std::nullopt;
  }
  if (!result.defined()) {
    result = at::empty(shape, a.options());
  } else if (!fits(result) || result.sizes() != at::IntArrayRef(shape) ||
             !result.is_non_overlapping_and_dense() || result.is_alias_of(a) ||
             result.is_alias_of(b) ||
             (addend.defined() && result.is_alias_of(addend) &&
              !at::native::is_set_to(result, addend))) {
    return std::nullopt;
  }

  const auto batched = [&](const at::Tensor& t) { return ndim == 2 ? t.unsqueeze(0) : t; };
  // With a beta of 0, a NaN in the addend must not show.
  kernel.launch(
      {batched(a), batched(b), beta.toDouble() == 0 ? at::Tensor() : batched(addend.expand(shape))},
      {batched(result)}, {{.real = alpha.toDouble()}, {.real = beta.toDouble()}});
  return result;
}

// Inductor calls the out= forms.
template <int kDims>
Maybe product_out(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) {
  return multiply(kDims, out, a, b);
}

template <int kDims>
Maybe add_product_out(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                      const at::Scalar& beta, const at::Scalar& alpha, const at::Tensor& out) {
  return multiply(kDims, out, a, b, addend, beta, alpha);
}

template <int kDims>
Maybe product(const at::Tensor& a, const at::Tensor& b) {
  return multiply(kDims, {}, a, b);
}

template <int kDims>
Maybe add_product(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
                  const at::Scalar& beta, const at::Scalar& alpha) {
  return multiply(kDims, {}, a, b, addend, beta, alpha);
}

template <int kDims>
Maybe add_product_in_place(const at::Tensor& self, const at::Tensor& a, const at::Tensor& b,
                           const at::Scalar& beta, const at::Scalar& alpha) {
  return multiply(kDims, self, a, b, self, beta, alpha);
}

MYDEV_NATIVE("mm", product<2>, kernel_name());
MYDEV_NATIVE("bmm", product<3>, kernel_name());
MYDEV_NATIVE("addmm", add_product<2>, kernel_name());
MYDEV_NATIVE("baddbmm", add_product<3>, kernel_name());
MYDEV_NATIVE("addmm_", add_product_in_place<2>, kernel_name());
MYDEV_NATIVE("baddbmm_", add_product_in_place<3>, kernel_name());
MYDEV_NATIVE("mm.out", product_out<2>, kernel_name());
MYDEV_NATIVE("bmm.out", product_out<3>, kernel_name());
MYDEV_NATIVE("addmm.out", add_product_out<2>, kernel_name());
MYDEV_NATIVE("baddbmm.out", add_product_out<3>, kernel_name());

}  // namespace
}  // namespace mydev
