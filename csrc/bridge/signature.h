#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <string>
#include <vector>

namespace mydev {

// What the bridge needs to know of an op's arguments, and CUDA's rules for their devices.
struct Signature {
  enum class OnCpu { kNever, kIfScalar, kAlways };

  struct Argument {
    std::string name;
    bool writes;
    bool is_generator;
    OnCpu on_cpu;
  };

  explicit Signature(const c10::FunctionSchema& schema);

  // The device that the call runs on. Throws where CUDA would refuse the mix.
  c10::DeviceIndex device_of(c10::ArrayRef<c10::IValue> values) const;

  std::string name;
  std::vector<Argument> arguments;
  size_t result_count;
};

// Calls visit(tensor) for each defined tensor in a value, also within lists.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

}  // namespace mydev
