// The values that a program gets where the real ones are absent. They are chosen to be harmless: a
// loss is finite, a check for NaN passes, and a choice among tokens or experts is spread evenly.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tools/dry_run/values.h"

namespace mydev::dry_run {

inline bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// A CPU tensor on the same memory. It lasts only as long as `tensor`.
at::Tensor bytes_on_host(const at::Tensor& tensor);

// A CPU tensor with the values that `tensor` counts as having. If those are absent, its elements
// share one place in memory.
at::Tensor stand_in_for(const at::Tensor& tensor);

void make_up_bytes(const Region& host, at::ScalarType dtype, Values values);

// The results of the op's CPU kernel for one element of each argument. Throws what that throws.
torch::jit::Stack on_one_element(const c10::OperatorHandle& op,
                                 c10::ArrayRef<c10::IValue> arguments);

// What stands for each element of the op's integer results.
int64_t guess_integer(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// If the op chooses places along a dimension, as argmax does, fills `indices` and returns true.
bool make_up_choices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                     const at::Tensor& indices);

}  // namespace mydev::dry_run
