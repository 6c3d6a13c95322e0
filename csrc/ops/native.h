// Gives an op a kernel of the device's own, with the bridge behind it for the calls that it
// declines.
//
//   static Maybe cumsum(const at::Tensor& self, int64_t dim, std::optional<at::ScalarType> dtype);
//   MYDEV_NATIVE("cumsum", cumsum, "cumsum");
//
// The function takes the schema's arguments, with std::vector for lists. Devices have been checked,
// and the right one is current. It returns std::nullopt to decline, also for invalid arguments: the
// CPU's kernel then raises torch's own error.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cfloat>
#include <cmath>

#include "runtime/activation.h"
#include "runtime/kernel.h"

namespace mydev {

using Maybe = std::optional<at::Tensor>;
using NativeKernel = std::function<Maybe(c10::ArrayRef<c10::IValue> arguments)>;

// The op is named like add.Tensor. Unless `needs` is null, the op is left to the bridge if the
// driver has no kernel of that name, and so costs nothing more there.
void register_native(const std::string& op, NativeKernel kernel, const char* needs);

// Whether a number is real and within float32's range. For others, the CPU's kernel may raise,
// compute in another dtype, or see a zero.
inline bool is_ordinary(const at::Scalar& number) {
  if (number.isBoolean() || number.isComplex() || number.isSymbolic()) return false;
  const double size = std::abs(number.toDouble());
  return !std::isnormal(size) || (size >= FLT_MIN && size <= FLT_MAX);
}

template <class... Parameters>
NativeKernel unboxing(Maybe (*function)(Parameters...)) {
  return [function](c10::ArrayRef<c10::IValue> arguments) {
    TORCH_CHECK(arguments.size() == sizeof...(Parameters), "mydev: a native kernel takes ",
                sizeof...(Parameters), " arguments, but its op has ", arguments.size());
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return function(arguments[kIndex].template to<std::decay_t<Parameters>>()...);
    }(std::index_sequence_for<Parameters...>());
  };
}

}  // namespace mydev

#define MYDEV_NATIVE(op, function, needs)           \
  MYDEV_ON_ACTIVATE(kNative) {                      \
    register_native(op, unboxing(function), needs); \
  }                                                 \
  static_assert(true)
