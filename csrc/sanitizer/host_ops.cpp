// torch's own hooks would not do: a dispatch mode is for one thread, and a RecordFunction callback
// can't throw. But every call carries the key BackendSelect, which only factories use.

#include "sanitizer/host_ops.h"

#include <ATen/ops/resolve_conj_native.h>
#include <torch/library.h>

#include <list>

#include "bridge/signature.h"
#include "bridge/values.h"
#include "runtime/kernel.h"

namespace mydev::sanitizer {
namespace {

using c10::DispatchKey;

CheckHostAccess check_access = nullptr;

void check(const std::string& op, const at::Tensor& tensor, bool writes) {
  const bool has_bytes = tensor.is_cpu() && tensor.layout() == at::kStrided &&
                         !tensor.key_set().has(DispatchKey::Python) && tensor.has_storage();
  if (has_bytes && tensor.storage().nbytes() != 0) check_access(op, region_of(tensor), writes);
}

void check_and_go_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  // A copy to or from the device is a launch, which its stream orders.
  const bool is_transfer =
      keys.has_backend(c10::BackendComponent::PrivateUse1Bit) && schema.name() == "aten::copy_";
  if (!is_transfer && !NestedLaunches::is_active() && !in_bad_fork()) {
    const c10::ArrayRef<c10::IValue> values = torch::jit::last(*stack, schema.arguments().size());
    for (size_t i = 0; i < values.size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      for_each_tensor(values[i], [&](const at::Tensor& tensor) {
        check(schema.name(), tensor, alias != nullptr && alias->isWrite());
      });
    }
  }
  constexpr c10::DispatchKeySet kAfter(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kAfter, stack);
}

// These two read memory with no op but this one.
at::Tensor resolve_conj(const at::Tensor& self) {
  static const std::string kName = "tolist() or numpy()";
  if (!NestedLaunches::is_active() && !in_bad_fork()) check(kName, self, /*writes=*/false);
  return at::native::resolve_conj(self);
}

bool touches_cpu_memory(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || op.hasKernelForDispatchKey(DispatchKey::BackendSelect) ||
      !(op.hasKernelForDispatchKey(DispatchKey::CPU) || name == "aten::copy_")) {
    return false;
  }
  return !op.hasTag(at::Tag::inplace_view) && name != "aten::is_set_to" && !Signature(op).is_view;
}

}  // namespace

std::shared_ptr<void> watch_host_ops(CheckHostAccess check) {
  check_access = check;
  const auto libraries = std::make_shared<std::list<torch::Library>>();
  const auto library = [&](DispatchKey key) -> torch::Library& {
    return libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  torch::Library& every_call = library(DispatchKey::BackendSelect);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !touches_cpu_memory(*op)) continue;
    every_call.impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<check_and_go_on>());
  }
  for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::AutogradCPU}) {
    library(key).impl("resolve_conj", TORCH_FN(resolve_conj));
  }
  return libraries;
}

}  // namespace mydev::sanitizer
