// Compiling and launching OpenCL C, and the table that kernel_find reads.
#pragma once

#include <functional>
#include <initializer_list>
#include <mutex>
#include <span>
#include <vector>

#include "driver/mydev_kernels.h"
#include "drivers/opencl/platform.h"
#include "drivers/opencl/stream.h"

namespace opencl {

// One call of a kernel of the ABI.
struct Call {
  MydevStream stream;
  std::span<const MydevOperand> operands;
  std::span<const MydevScalar> scalars;
};

}  // namespace opencl

struct MydevKernelImpl {
  std::string name;
  MydevDtype dtype;
  std::function<void(const opencl::Call&)> launch;
};

namespace opencl {

// Returns true, so that a file can add its kernels as the library loads.
bool add_kernel(MydevKernelImpl kernel);
MydevKernel find_kernel(const char* name, MydevDtype dtype);

// Every launch has work-groups of this size. PoCL would compile anew for each other one.
constexpr size_t kGroup = 64;

// An operand's geometry, in elements. The prelude in program.cpp has the same struct.
struct View {
  explicit View(const MydevOperand& operand);
  int64_t count() const;

  int64_t offset = 0, dtype = MYDEV_ABSENT, ndim = 0;
  int64_t sizes[MYDEV_MAX_DIMS] = {}, strides[MYDEV_MAX_DIMS] = {};
};

// A kernel's arguments. An operand makes two: its buffer, then its View.
class Arguments {
 public:
  Arguments& operand(const MydevOperand& operand) { return this->operand(operand, View(operand)); }
  Arguments& operand(const MydevOperand& operand, const View& view);
  Arguments& real(double number, MydevDtype as);
  template <class Value>
  Arguments& value(const Value& value) {
    values_.emplace_back(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

 private:
  friend class Source;
  std::vector<std::string> values_;
};

// OpenCL C with a kernel named `run`, in which T is `type`. It compiles at its first launch.
class Source {
 public:
  Source(MydevDtype type, std::string text) : type_(type), text_(std::move(text)) {}

  void launch(MydevStream stream, size_t groups, const Arguments& arguments);

 private:
  Function compile() const;

  const MydevDtype type_;
  const std::string text_;
  std::mutex mutex_;  // A cl_kernel holds its arguments, so one thread launches it at a time.
  Function function_ = nullptr;
};

// How many groups give each of `count` items a work-item.
inline size_t groups_for(int64_t count) {
  return (count + kGroup - 1) / kGroup;
}

}  // namespace opencl
