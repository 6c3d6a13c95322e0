// The kernels that the driver offers.
#pragma once

#include "driver/mydev_kernels.h"
#include "drivers/opencl/program.h"

namespace opencl {

// One call of a kernel of the ABI.
struct Call {
  // Runs OpenCL C whose T is the call's.
  void run(const std::string& source, int64_t groups,
           const std::vector<Argument>& arguments) const {
    launch(stream, source, dtype, groups, arguments);
  }
  // Runs another kernel of the table, which needs no workspace.
  void run_kernel(const char* name, MydevDtype type, std::vector<Operand> operands,
                  std::vector<MydevScalar> scalars = {}) const;
  // The next piece of the workspace.
  Operand scratch(MydevDtype type, const std::vector<int64_t>& shape);
  int64_t integer(size_t i) const { return scalars[i].integer; }
  // In the dtype of the call's sums.
  Argument real(size_t i) const { return Argument::real(scalars[i].real, dtype); }

  MydevStream stream;
  MydevDtype dtype;
  std::vector<Operand> operands;
  std::vector<MydevScalar> scalars;
  MydevPtr workspace{};
};

using Dtypes = std::vector<MydevDtype>;
// The runtime widens halves, so that casts and cross-entropy are all that take them.
inline const Dtypes kFloats = {MYDEV_FLOAT32, MYDEV_FLOAT64};
inline const Dtypes kIntegers = {MYDEV_UINT8, MYDEV_INT8, MYDEV_INT16, MYDEV_INT32, MYDEV_INT64};
inline const Dtypes kHalves = {MYDEV_FLOAT16, MYDEV_BFLOAT16};
inline const Dtypes kBool = {MYDEV_BOOL}, kLong = {MYDEV_INT64};
// Each stands for every dtype of its size.
inline const Dtypes kBits = {MYDEV_UINT8, MYDEV_INT16, MYDEV_INT32, MYDEV_INT64};
Dtypes operator+(Dtypes some, const Dtypes& more);

// Adds a kernel as the library loads. `workspace` takes the call's scratch, as the launch will.
struct Offer {
  Offer(const char* name, const Dtypes& dtypes, std::function<void(Call&)> launch,
        std::function<void(Call&)> workspace = nullptr);
};

MydevKernel find_kernel(const char* name, MydevDtype dtype);
const char* kernel_name(size_t index);

}  // namespace opencl

struct MydevKernelImpl {
  MydevDtype dtype;
  std::function<void(opencl::Call&)> launch;
  std::function<size_t(opencl::Call)> workspace{};
};
