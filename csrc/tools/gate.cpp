#include "tools/gate.h"

#include <ATen/Context.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "bridge/values.h"
#include "core/activation.h"

namespace mydev {
namespace {

using c10::DispatchKey;

struct FunctionKernel final : c10::OperatorKernel {
  explicit FunctionKernel(BoxedFunction function) : function(std::move(function)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    function(op, keys, stack);
  }

  const BoxedFunction function;
};

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool has_dtype(const c10::FunctionSchema& schema, const torch::jit::Stack& stack,
               const std::vector<c10::ScalarType>& dtypes) {
  bool has = dtypes.empty();
  const auto note = [&](c10::ScalarType dtype) { has |= std::ranges::count(dtypes, dtype) != 0; };
  const c10::IValue* value = torch::jit::last(stack, schema.arguments().size()).data();
  for (const c10::Argument& argument : schema.arguments()) {
    for_each_tensor(*value, [&](const at::Tensor& tensor) {
      if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) note(tensor.scalar_type());
    });
    if (value->isInt() && argument.name().ends_with("dtype")) note(value->toScalarType());
    ++value;
  }
  return has;
}

bool products_use_tf32() {
  return !at::NoTF32Guard::should_disable_tf32() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

}  // namespace

void replace_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, BoxedFunction function) {
  NoWarnings silence;  // torch warns when a kernel is replaced.
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  make_library(std::string(*op.operator_name().getNamespace()).c_str(), key)
      .impl(c10::toString(op.operator_name()).c_str(),
            torch::CppFunction::makeFromBoxedFunctor(
                std::make_unique<FunctionKernel>(std::move(function))));
}

void add_gate(const c10::OperatorHandle& op, c10::DispatchKey key, Gate gate,
              const c10::OperatorHandle& rule) {
  const auto call_rule = [rule, kernel = rule.getComputedKernelForDispatchKey(DispatchKey::CPU)](
                             c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    kernel.callBoxed(rule, keys, &stack);
  };
  const auto on_host = gate.runs_on_host ? std::make_shared<Signature>(op) : nullptr;
  if (on_host) on_host->host_kernel = call_rule;
  replace_kernel(
      op, key,
      [=, stock = op.getComputedKernelForDispatchKey(key)](
          const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
        // The tracer would take the host's aliases for constants; see ops/convolution.cpp.
        if ((on_host && c10::impl::tls_is_dispatch_key_included(DispatchKey::Tracer)) ||
            (gate.needs_tf32_products && !products_use_tf32()) ||
            !has_dtype(op.schema(), *stack, gate.dtypes)) {
          return stock.callBoxed(op, keys, stack);
        }
        on_host ? run_bridged(op, *on_host, *stack) : call_rule(keys, *stack);
      });
}

void add_prelude(const c10::OperatorHandle& op, Scratch (*before)(c10::ArrayRef<c10::IValue>)) {
  const DispatchKey key = DispatchKey::PrivateUse1;
  replace_kernel(
      op, key,
      [=, stock = op.getComputedKernelForDispatchKey(key)](
          const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
        const Scratch scratch = before(torch::jit::last(*stack, op.schema().arguments().size()));
        stock.callBoxed(op, keys, stack);
      });
}

}  // namespace mydev
