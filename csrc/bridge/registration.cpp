// Which ops the bridge serves.
//
// Note [One registration an op]
// A backend fallback ranks below composite kernels. With only a fallback, add.Tensor would arrive
// as empty() and add.out, and layer_norm as a chain of other ops. So each aten op that has a CPU
// kernel gets its own registration, and the fallback is left with other libraries' ops.

#include <c10/util/CallOnce.h>
#include <torch/library.h>

#include <set>
#include <string_view>

#include "bridge/bridge.h"
#include "runtime/activation.h"

namespace mydev {
namespace {

using c10::DispatchKey;

// Composite ops that are not what they claim: they pick an implementation by device and have none
// for one that they don't know, or they read memory themselves.
const std::set<std::string_view> kNotDeviceNeutral = {
    "aten::convolution",
    "aten::_convolution",
    "aten::convolution_backward",
    "aten::conj_physical_",
    "aten::kaiser_window",
    "aten::mode",
    "aten::range",
    "aten::choose_qparams_optimized",
    "aten::_saturate_weight_to_fp16",
};

// Kernels of nested tensors that work on any device as they are, and that return CPU tensors or
// move between devices, which the bridge would undo.
const std::set<std::string_view> kNestedOnAnyDevice = {
    "aten::_nested_tensor_size",
    "aten::_nested_tensor_strides",
    "aten::_nested_tensor_storage_offsets",
    "aten::_to_copy",
    "aten::copy_",
    "aten::empty_like",
    "aten::is_pinned",
    "aten::_pin_memory",
    "aten::native_dropout",
};

class BridgedKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    // A program uses few of the ops, so reading the schema waits for the first call.
    c10::call_once(once_, [&] { signature_.emplace(op); });
    run_bridged(op, *signature_, *stack);
  }

 private:
  c10::once_flag once_;
  std::optional<Signature> signature_;
};

void nested_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::NestedTensorCPU), stack);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(DispatchKey::CPU), op.operator_name(),
                              " is not implemented for mydev: it has neither a kernel for the "
                              "device nor one for the CPU");
  run_bridged(op, Signature(op), *stack);
}

torch::CppFunction bridged() {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BridgedKernel>());
}

MYDEV_ON_ACTIVATE(kBridge) {
  torch::Library& dense = make_library("aten", DispatchKey::PrivateUse1);
  torch::Library& nested = make_library("aten", DispatchKey::NestedTensorPrivateUse1);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() != "aten") continue;
    const c10::OperatorHandle op = *dispatcher.findOp(name);
    const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };

    if ((has(DispatchKey::CPU) || kNotDeviceNeutral.contains(name.name)) &&
        !has(DispatchKey::PrivateUse1)) {
      dense.impl(c10::toString(name).c_str(), bridged());
    }
    // nn.TransformerEncoder makes nested tensors of its own accord, in inference with a mask.
    if (has(DispatchKey::NestedTensorCPU)) {
      nested.impl(c10::toString(name).c_str(),
                  kNestedOnAnyDevice.contains(name.name)
                      ? torch::CppFunction::makeFromBoxedFunction<nested_cpu_kernel>()
                      : bridged());
    }
  }
  make_library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

}  // namespace
}  // namespace mydev
