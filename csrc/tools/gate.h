// How a GPU's rules, which are written in Python, stand in front of the device's kernels. Most are
// about a few dtypes, so a gate sends all other calls past them at no cost.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace mydev {

using BoxedFunction =
    std::function<void(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*)>;

void replace_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, BoxedFunction function);

struct Gate {
  // The rule gets the calls with a tensor or an argument of one of these. If empty, it gets all.
  std::vector<c10::ScalarType> dtypes;
  bool needs_tf32_products;  // It gets none unless torch's flags allow TF32 for cuBLAS.
  // It runs over the bridge, in place of the CPU's kernel: as one launch, on CPU tensors.
  bool runs_on_host;
};

// `rule` is an op with the same schema, whose kernel for the CPU's key is the rule. It has to be
// one of its own, since torch keeps only one Python kernel per op and key.
void add_gate(const c10::OperatorHandle& op, c10::DispatchKey key, Gate gate,
              const c10::OperatorHandle& rule);

// Calls `before` with each call's arguments, and then the device's kernel, until whose end the
// memory that it returns is kept.
using Scratch = std::vector<c10::DataPtr>;
void add_prelude(const c10::OperatorHandle& op, Scratch (*before)(c10::ArrayRef<c10::IValue>));

}  // namespace mydev
