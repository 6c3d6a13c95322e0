// Some CPU kernels keep a running sum of halves in half precision, where it stalls: in bfloat16,
// 256 + 1 is 256. CUDA's kernels sum in float32. Others multiply halves slowly. The bridge gives
// both kinds float32 copies, and rounds their results once.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/signature.h"

namespace mydev {

bool may_need_widening(const c10::FunctionSchema& schema);

// As op.redispatchBoxed(), for such an op and CPU tensors.
void call_widened(const c10::OperatorHandle& op, const Signature& signature,
                  c10::DispatchKeySet keys, torch::jit::Stack& stack);

}  // namespace mydev
