#pragma once

#include "ops/native.h"

namespace mydev {

// One way in which a driver's pointwise kernel serves an op.
struct Pointwise {
  enum class Form { kFunctional, kInPlace, kOut };

  Maybe run(Arguments arguments) const;

  const char* kernel;
  c10::OperatorHandle of_kernel;   // The op that the kernel is named for.
  c10::OperatorHandle functional;  // The served op's functional form.
  Form form;
};

}  // namespace mydev
