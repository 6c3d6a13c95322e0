#pragma once

#include <cstdint>
#include <vector>

#include "driver/mydev_driver.h"
#include "drivers/host/dims.h"

namespace host {

// A MydevOperand with a host address and its own shape, so that it can wait in a queue.
struct Operand {
  char* data = nullptr;
  MydevDtype dtype = MYDEV_ABSENT;
  Dims sizes, strides;
};

struct Arguments {
  std::vector<Operand> operands;
  std::vector<MydevScalar> scalars;
};

// Of a floating-point dtype, or of int64.
inline int64_t item_size(MydevDtype dtype) {
  if (dtype == MYDEV_FLOAT16 || dtype == MYDEV_BFLOAT16) return 2;
  return dtype == MYDEV_FLOAT32 ? 4 : 8;
}

// The files of kernels/ are compiled once for each of these.
enum class InstructionSet { portable, avx2, avx512 };

}  // namespace host

struct MydevKernelImpl {
  host::InstructionSet instruction_set;
  const char* name;
  MydevDtype dtype;
  void (*run)(const host::Arguments&) = nullptr;
  // Whether it beats torch's CPU kernel on these operands. If null, it always does.
  bool (*is_worthwhile)(const MydevOperand*, const MydevScalar*) = nullptr;
  // Whether it is able to take them. If null, it takes all that its entry in the ABI allows.
  bool (*can_take)(const MydevOperand*, const MydevScalar*) = nullptr;
  bool multiplies = false;  // Then MYDEV_HOST_MATMUL and the processor decide if it is offered.
  // A foreach kernel has this in place of `run`. See drivers/host/chain.h.
  void (*run_part)(const host::Arguments&, size_t tensor, int64_t first, int64_t count) = nullptr;
};

namespace host {

// Called as the library loads, before the processor is known. So a caller passes constants, and
// runs none of its own instruction set's code. Returns true.
bool add_kernels(const MydevKernelImpl* kernels, size_t count);

// Picks the best set that this processor has, or the one that MYDEV_HOST_ISA names, and reads
// MYDEV_HOST_MATMUL.
void choose_kernels();
const char* instruction_set_name();

MydevKernel find_kernel(const char* name, MydevDtype dtype);
bool accepts(MydevKernel kernel, const MydevOperand* operands, const MydevScalar* scalars);

}  // namespace host
