#include "drivers/host/kernel_table.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <string>

#include "driver/mydev_kernels.h"
#include "drivers/host/failure.h"

namespace host {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "avx512"};
InstructionSet chosen = InstructionSet::portable;
enum class Products { kAuto, kDriver, kTorch } products = Products::kAuto;

std::vector<MydevKernel>& kernels_of(InstructionSet set) {
  static std::vector<MydevKernel> kernels[std::size(kNames)];
  return kernels[static_cast<int>(set)];
}

InstructionSet best_supported() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return InstructionSet::portable;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
#else
  return InstructionSet::portable;
#endif
}

// Whether a kernel that multiplies outruns what torch has for this processor.
bool outruns_torch(MydevKernel kernel) {
  if (chosen == InstructionSet::portable) return false;
#ifdef __x86_64__
  // oneDNN has instructions for bfloat16 there, and these kernels have not.
  const bool has_bfloat16 =
      chosen == InstructionSet::avx512 && __builtin_cpu_supports("avx512bf16");
  if (kernel->dtype == MYDEV_BFLOAT16 && has_bfloat16) return false;
  // torch's float32 product is MKL's, which is tuned for Intel's processors.
  if (kernel->dtype == MYDEV_FLOAT32 && std::strcmp(kernel->name, MYDEV_MATMUL) == 0) {
    return !__builtin_cpu_is("intel");
  }
#endif
  return true;
}

bool is_offered(MydevKernel kernel) {
  return !kernel->multiplies || products == Products::kDriver ||
         (products == Products::kAuto && outruns_torch(kernel));
}

// " AVX-512 " becomes "avx512".
std::string normalized(const std::string& text) {
  std::string name;
  for (const unsigned char c : text) {
    if (!std::isspace(c) && c != '-' && c != '_') name += static_cast<char>(std::tolower(c));
  }
  return name;
}

void choose_instruction_set() {
  chosen = best_supported();
  const char* setting = std::getenv("MYDEV_HOST_ISA");
  const std::string name = normalized(setting ? setting : "");
  if (name.empty()) return;

  const std::string shown = std::string("MYDEV_HOST_ISA=\"") + setting + "\"";
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) {
    throw Failure(MYDEV_ERROR, shown + " is not one of portable, avx2 and avx512");
  }
  const auto wanted = static_cast<InstructionSet>(found - kNames);
  if (wanted > chosen) {
    throw Failure(MYDEV_ERROR,
                  shown + " is more than this processor has, which is " + instruction_set_name());
  }
  chosen = wanted;
}

void choose_matmul() {
  const char* setting = std::getenv("MYDEV_HOST_MATMUL");
  const std::string name = normalized(setting ? setting : "");
  if (!name.empty() && name != "auto" && name != "driver" && name != "torch") {
    throw Failure(MYDEV_ERROR, std::string("MYDEV_HOST_MATMUL=\"") + setting +
                                   "\" is not one of auto, driver and torch");
  }
  if (name == "driver") products = Products::kDriver;
  if (name == "torch") products = Products::kTorch;
}

}  // namespace

bool add_kernels(const MydevKernelImpl* kernels, size_t count) {
  for (size_t i = 0; i < count; ++i) kernels_of(kernels[i].instruction_set).push_back(kernels + i);
  return true;
}

void choose_kernels() {
  choose_instruction_set();
  choose_matmul();
}

const char* instruction_set_name() {
  return kNames[static_cast<int>(chosen)];
}

MydevKernel find_kernel(const char* name, MydevDtype dtype) {
  for (const MydevKernel kernel : kernels_of(chosen)) {
    if (kernel->dtype == dtype && std::strcmp(kernel->name, name) == 0) {
      return is_offered(kernel) ? kernel : nullptr;
    }
  }
  return nullptr;
}

bool accepts(MydevKernel kernel, const MydevOperand* operands, const MydevScalar* scalars) {
  const bool is_asked_for = kernel->multiplies && products == Products::kDriver;
  return (kernel->can_take == nullptr || kernel->can_take(operands, scalars)) &&
         (is_asked_for || kernel->is_worthwhile == nullptr ||
          kernel->is_worthwhile(operands, scalars));
}

}  // namespace host
