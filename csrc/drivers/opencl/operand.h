// A tensor, as the kernels of this driver see it.
#pragma once

#include <vector>

#include "drivers/opencl/stream.h"

namespace opencl {

size_t size_of(MydevDtype dtype);

// An operand's geometry, in elements. The prelude in program.cpp has the same struct.
struct View {
  int64_t offset = 0;
  int32_t dtype = MYDEV_ABSENT, ndim = 0;
  int64_t strides[MYDEV_MAX_DIMS] = {};
  uint32_t sizes[MYDEV_MAX_DIMS] = {};
};

// OpenCL promises a kernel 1024 bytes of arguments, and no more.
constexpr size_t kArgumentBytes = 1024,
                 kMostOperands = kArgumentBytes / (sizeof(View) + sizeof(Memory));

struct Operand : View {
  Operand() = default;
  Operand(const MydevOperand& operand);
  // A contiguous one.
  Operand(MydevPtr data, MydevDtype dtype, const std::vector<int64_t>& shape);

  static bool can_describe(const MydevOperand& operand);

  explicit operator bool() const { return dtype != MYDEV_ABSENT; }
  int64_t count() const;
  std::vector<int64_t> shape() const { return {sizes, sizes + ndim}; }
  Operand transposed(int a, int b) const;
  Operand narrowed(int dim, int64_t start, int64_t size) const;

  MydevBuffer buffer = nullptr;
};

}  // namespace opencl
