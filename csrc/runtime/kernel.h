// Launching the driver's kernels on tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/launch.h"
#include "runtime/stream.h"

namespace mydev {

// The bytes from a tensor's first element to its last. Throws if its storage does not hold them.
Range range_of(const at::Tensor& tensor);
Region region_of(const at::Tensor& tensor, Region::Needs needs = Region::Needs::kNothing);

// One of mydev_kernels.h, for the device and dtype of a tensor.
class Kernel {
 public:
  Kernel(const char* name, const at::Tensor& first_operand);

  // Whether the driver has it.
  explicit operator bool() const { return handle_ != nullptr; }

  // Queues it on the current stream. An undefined tensor is an absent operand.
  void launch(at::TensorList inputs, at::TensorList outputs,
              c10::ArrayRef<MydevScalar> scalars = {}) const;

 private:
  const char* name_;
  c10::DeviceIndex device_;
  MydevKernel handle_ = nullptr;
};

// Whether a kernel can take the tensor as it is, beside `first_operand`.
bool is_plain_operand(const at::Tensor& tensor, const at::Tensor& first_operand);

}  // namespace mydev
