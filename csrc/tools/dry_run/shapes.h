// What a call would leave behind, found without its values.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/signature.h"

namespace mydev::dry_run {

// A call that was made on stand-ins for its tensors.
struct Outcome {
  torch::jit::Stack arguments, results;
};

// From the op's Meta kernel. Throws what that throws.
std::shared_ptr<const Outcome> outcome_by_meta(const c10::OperatorHandle& op,
                                               c10::ArrayRef<c10::IValue> arguments);

// While one lives, this thread's ops reach their kernels with no mode of the program's between.
class PlainDispatch {
 public:
  PlainDispatch();
  ~PlainDispatch();

 private:
  struct Guards;
  std::unique_ptr<Guards> guards_;
};

}  // namespace mydev::dry_run
