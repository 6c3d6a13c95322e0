// What a bridged call does with its tensors, for the launch point's observers.
#pragma once

#include "bridge/signature.h"
#include "runtime/launch.h"

namespace mydev {

void describe_arguments(const c10::OperatorHandle& op, const Signature& signature,
                        c10::ArrayRef<c10::IValue> arguments, Launch& launch);
void describe_results(const Signature& signature, c10::ArrayRef<c10::IValue> results,
                      Launch& launch);

}  // namespace mydev
