// The memory that a tensor covers.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/launch.h"
#include "core/stream.h"

namespace mydev {

// The bytes from a tensor's first element to its last. Throws if its storage does not hold them.
Range range_of(const at::Tensor& tensor);
Region region_of(const at::Tensor& tensor, Region::Needs needs = Region::Needs::kNothing);
// A dense tensor, for work that moves its bytes.
Region bytes_of(const at::Tensor& tensor);

}  // namespace mydev
