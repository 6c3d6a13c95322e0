#include "drivers/opencl/kernel_table.h"

#include <map>
#include <string_view>

namespace opencl {
namespace {

auto& kernels() {
  static auto& all = *new std::map<std::string_view, std::map<MydevDtype, MydevKernelImpl>>;
  return all;
}

}  // namespace

void Call::run_kernel(const char* name, MydevDtype type, std::vector<Operand> its_operands,
                      std::vector<MydevScalar> its_scalars) const {
  Call call{stream, type, std::move(its_operands), std::move(its_scalars)};
  find_kernel(name, type)->launch(call);
}

Operand Call::scratch(MydevDtype type, const std::vector<int64_t>& shape) {
  const Operand piece(workspace, type, shape);
  workspace.offset += (piece.count() * size_of(type) + 63) / 64 * 64;
  return piece;
}

Dtypes operator+(Dtypes some, const Dtypes& more) {
  some.insert(some.end(), more.begin(), more.end());
  return some;
}

Offer::Offer(const char* name, const Dtypes& dtypes, std::function<void(Call&)> launch,
             std::function<void(Call&)> workspace) {
  for (const MydevDtype dtype : dtypes) {
    MydevKernelImpl& kernel = kernels()[name][dtype] = {dtype, launch};
    if (workspace == nullptr) continue;
    kernel.workspace = [workspace](Call call) {
      workspace(call);
      return call.workspace.offset;
    };
  }
}

MydevKernel find_kernel(const char* name, MydevDtype dtype) {
  const auto named = kernels().find(name);
  if (named == kernels().end() || !named->second.contains(dtype) ||
      (dtype == MYDEV_FLOAT64 && !features().float64) ||
      (named->first == MYDEV_SCATTER_ADD && size_of(dtype) == 8 && !features().int64_atomics)) {
    return nullptr;
  }
  return &named->second.at(dtype);
}

const char* kernel_name(size_t index) {
  return index < kernels().size() ? std::next(kernels().begin(), index)->first.data() : nullptr;
}

}  // namespace opencl
