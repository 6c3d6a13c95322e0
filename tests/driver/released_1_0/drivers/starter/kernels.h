// What a kernel of this driver is written with. relu.cpp is the example.
#pragma once

#include <list>

#include "driver/mydev_driver.h"

struct MydevBufferImpl {
  char* data;  // PORT: your runtime's handle or device address.
};

struct MydevKernelImpl {
  const char* name;
  MydevDtype dtype;
  void (*run)(const MydevOperand* operands, const MydevScalar* scalars);
};

namespace starter {

inline std::list<MydevKernelImpl>& kernels() {
  static std::list<MydevKernelImpl> all;
  return all;
}

inline char* address(MydevPtr place) {
  return place.buffer->data + place.offset;
}

inline int64_t count(const MydevOperand& operand) {
  int64_t product = 1;
  for (int dim = 0; dim < operand.ndim; ++dim) product *= operand.sizes[dim];
  return product;
}

// The element with this row-major number, whatever the strides.
template <class T>
T& element(const MydevOperand& operand, int64_t number) {
  T* found = reinterpret_cast<T*>(address(operand.data));
  for (int dim = operand.ndim - 1; dim >= 0; --dim) {
    found += number % operand.sizes[dim] * operand.strides[dim];
    number /= operand.sizes[dim];
  }
  return *found;
}

}  // namespace starter

// Offers a function as the kernel of this name and dtype. See driver/mydev_kernels.h for the names.
#define STARTER_KERNEL(name, dtype, function)              \
  [[maybe_unused]] static const auto& function##_##dtype = \
      starter::kernels().emplace_back(MydevKernelImpl{name, dtype, function})
