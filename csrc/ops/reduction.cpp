#include <ATen/ops/empty.h>

#include "ops/native.h"

namespace mydev {
namespace {

using Dims = std::vector<int64_t>;

// No dims means all of them.
Maybe reduce(const char* name, const at::Tensor& self, const Dims& dims, bool keepdim) {
  const Kernel kernel(name, self);
  const int64_t ndim = self.dim();
  if (!kernel || !is_plain_operand(self, self) || ndim == 0) {
    return std::nullopt;
  }
  std::vector<bool> is_reduced(ndim, dims.empty());
  for (const int64_t dim : dims) {
    if (dim < -ndim || dim >= ndim || is_reduced[(dim + ndim) % ndim]) return std::nullopt;
    is_reduced[(dim + ndim) % ndim] = true;
  }

  at::DimVector with_ones, without;
  for (int64_t dim = 0; dim < ndim; ++dim) {
    with_ones.push_back(is_reduced[dim] ? 1 : self.size(dim));
    if (!is_reduced[dim]) without.push_back(self.size(dim));
  }
  const at::Tensor result = at::empty(keepdim ? with_ones : without, self.options());
  return kernel.launch({self}, {result.view(with_ones)}) ? Maybe(result) : std::nullopt;
}

Maybe sum(const at::Tensor& self, const std::optional<Dims>& dims, bool keepdim,
          std::optional<at::ScalarType> dtype) {
  const at::ScalarType summed = self.is_floating_point() ? self.scalar_type() : at::kLong;
  if (self.scalar_type() != summed || dtype.value_or(summed) != summed) return std::nullopt;
  return reduce(MYDEV_SUM, self, dims.value_or(Dims()), keepdim);
}

Maybe mean(const at::Tensor& self, const std::optional<Dims>& dims, bool keepdim,
           std::optional<at::ScalarType> dtype) {
  if (!self.is_floating_point() || (dtype && *dtype != self.scalar_type())) return std::nullopt;
  return reduce(MYDEV_MEAN, self, dims.value_or(Dims()), keepdim);
}

Maybe amax(const at::Tensor& self, const Dims& dims, bool keepdim) {
  return reduce(MYDEV_AMAX, self, dims, keepdim);
}

Maybe amin(const at::Tensor& self, const Dims& dims, bool keepdim) {
  return reduce(MYDEV_AMIN, self, dims, keepdim);
}

MYDEV_NATIVE("sum.dim_IntList", sum, MYDEV_SUM);
MYDEV_NATIVE("mean.dim", mean, MYDEV_MEAN);
MYDEV_NATIVE("amax", amax, MYDEV_AMAX);
MYDEV_NATIVE("amin", amin, MYDEV_AMIN);

}  // namespace
}  // namespace mydev
