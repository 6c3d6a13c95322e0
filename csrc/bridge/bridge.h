// The bridge runs an op's CPU kernel on device tensors. It serves every op that has no kernel of
// the device's own.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/signature.h"

namespace mydev {

// Replaces the op's arguments on the stack with its results.
void run_bridged(const c10::OperatorHandle& op, const Signature& signature,
                 torch::jit::Stack& stack);

// For a device kernel that handles only some cases itself. Op is a struct of at::_ops.
template <class Op, class... Arguments>
torch::jit::Stack run_bridged(Arguments&&... arguments) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  static const Signature signature(op);
  torch::jit::Stack stack;
  stack.reserve(sizeof...(arguments));
  torch::jit::push(stack, std::forward<Arguments>(arguments)...);
  run_bridged(op, signature, stack);
  return stack;
}

}  // namespace mydev
