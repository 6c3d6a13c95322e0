#include "drivers/opencl/operand.h"

#include <algorithm>
#include <numeric>

namespace opencl {

size_t size_of(MydevDtype dtype) {
  switch (dtype) {
    case MYDEV_INT16:
    case MYDEV_FLOAT16:
    case MYDEV_BFLOAT16:
      return 2;
    case MYDEV_INT32:
    case MYDEV_FLOAT32:
      return 4;
    case MYDEV_INT64:
    case MYDEV_FLOAT64:
      return 8;
    default:
      return 1;
  }
}

Operand::Operand(const MydevOperand& operand) {
  if (operand.dtype == MYDEV_ABSENT) return;
  *this = Operand(operand.data, operand.dtype, {operand.sizes, operand.sizes + operand.ndim});
  std::copy_n(operand.strides, ndim, strides);
}

Operand::Operand(MydevPtr data, MydevDtype type, const std::vector<int64_t>& shape)
    : buffer(data.buffer) {
  offset = data.offset / size_of(type);
  dtype = type;
  ndim = shape.size();
  for (int64_t dim = ndim - 1, stride = 1; dim >= 0; stride *= shape[dim--]) {
    sizes[dim] = shape[dim];
    strides[dim] = stride;
  }
}

bool Operand::can_describe(const MydevOperand& operand) {
  return operand.dtype == MYDEV_ABSENT ||
         std::all_of(operand.sizes, operand.sizes + operand.ndim,
                     [](int64_t size) { return size <= UINT32_MAX; });
}

int64_t Operand::count() const {
  return std::accumulate(sizes, sizes + ndim, int64_t{1}, std::multiplies());
}

Operand Operand::transposed(int a, int b) const {
  Operand other = *this;
  std::swap(other.sizes[a], other.sizes[b]);
  std::swap(other.strides[a], other.strides[b]);
  return other;
}

Operand Operand::narrowed(int dim, int64_t start, int64_t size) const {
  Operand part = *this;
  part.offset += start * strides[dim];
  part.sizes[dim] = size;
  return part;
}

}  // namespace opencl
