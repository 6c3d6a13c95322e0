// Compiling and launching OpenCL C.
#pragma once

#include "drivers/opencl/operand.h"
#include "drivers/opencl/platform.h"

namespace opencl {

// An operand makes two of a kernel's parameters, as the prelude's IN and OUT declare them.
struct Argument {
  Argument(const Operand& operand) : Argument(of(static_cast<const View&>(operand))) {
    buffer = operand.buffer;
    is_operand = true;
  }
  Argument(int64_t number) : Argument(of(number)) {}
  // A double beside float64, and else a float.
  static Argument real(double number, MydevDtype beside) {
    return beside == MYDEV_FLOAT64 ? of(number) : of(static_cast<float>(number));
  }
  template <class Value>
  static Argument of(const Value& value) {
    return Argument(std::string(reinterpret_cast<const char*>(&value), sizeof(value)));
  }

  std::string bytes;
  MydevBuffer buffer = nullptr;
  bool is_operand = false;

 private:
  explicit Argument(std::string bytes) : bytes(std::move(bytes)) {}
};

// `source` defines KERNEL(parameters), in which T is `type`. It compiles at its first launch.
void launch(MydevStream stream, const std::string& source, MydevDtype type, int64_t groups,
            const std::vector<Argument>& arguments);

// How many groups give each of `count` items a work-item.
inline int64_t groups_for(int64_t count) {
  return (count + kGroup - 1) / kGroup;
}

}  // namespace opencl
