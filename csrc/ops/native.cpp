#include "ops/native.h"

#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "ops/native_call.h"

namespace mydev {
namespace {

c10::ScalarType first_dtype(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& value : arguments) {
    if (value.isTensor() && value.toTensor().is_privateuseone()) {
      return value.toTensor().scalar_type();
    }
  }
  return c10::ScalarType::Undefined;
}

class NativeOrBridged final : public c10::OperatorKernel {
 public:
  NativeOrBridged(const c10::OperatorHandle& op, NativeKernel kernel)
      : signature_(op), op_(signature_.name), kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const size_t count = signature_.arguments.size();
    if (Maybe result = op_.is_allowed() ? attempt(torch::jit::last(*stack, count)) : Maybe()) {
      torch::jit::drop(*stack, count);
      stack->emplace_back(std::move(*result));
    } else {
      run_bridged(op, signature_, *stack);
    }
  }

 private:
  Maybe attempt(c10::ArrayRef<c10::IValue> arguments) const {
    const c10::DeviceGuard guard({kDeviceType, signature_.device_of(arguments)});
    NativeCall call(op_, first_dtype(arguments), [&] { return arguments.vec(); });
    Maybe result = kernel_(arguments);
    if (result) call.finish(*result);
    return result;
  }

  Signature signature_;
  NativeOp op_;
  NativeKernel kernel_;
};

}  // namespace

void register_native(const std::string& op, NativeKernel kernel, const char* needs) {
  if (needs != nullptr && !driver_has_kernel(needs)) return;
  const size_t dot = std::min(op.find('.'), op.size());
  const std::string name = "aten::" + op.substr(0, dot);
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(
      name.c_str(), op.substr(std::min(dot + 1, op.size())).c_str());
  // Autograd would stop looking inside such an op, and have no formula for it.
  TORCH_CHECK(handle.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
                  !handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd),
              "mydev: ", op, " is a composite op, which needs an override; see docs/overrides.md");
  TORCH_CHECK(handle.schema().returns().size() == 1, "mydev: MYDEV_NATIVE is for ops with one ",
              "result, which ", op, " is not; register it with MYDEV_KERNELS");
  make_library("aten", c10::DispatchKey::PrivateUse1)
      .impl(op.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                            std::make_unique<NativeOrBridged>(handle, std::move(kernel))));
}

}  // namespace mydev
