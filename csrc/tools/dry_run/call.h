// One call of an op in a dry run: for real if its values are there, and otherwise by shape.
#pragma once

#include "bridge/signature.h"

namespace mydev::dry_run {

// For a bridged op. It is callbacks::run_dry.
bool run(const c10::OperatorHandle& op, const Signature& signature, torch::jit::Stack& stack,
         c10::function_ref<void()> run_for_real);

// For an op of the CPU.
void run_on_host(const c10::OperatorHandle& op, const Signature& signature,
                 torch::jit::Stack& stack, c10::function_ref<void()> run_for_real);

}  // namespace mydev::dry_run
