#pragma once

#include "runtime/kernel.h"

namespace at {
struct TensorIteratorBase;
}

namespace mydev {

// Launches on an iterator's one output and its inputs, which are plain operands.
void launch_pointwise(const Kernel& kernel, const at::TensorIteratorBase& iterator,
                      c10::ArrayRef<MydevScalar> scalars = {});

}  // namespace mydev
