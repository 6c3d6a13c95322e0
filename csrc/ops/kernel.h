// Launching the driver's kernels on tensors.
#pragma once

#include "driver/mydev_kernels.h"
#include "memory/regions.h"

namespace at {
struct TensorIteratorBase;
}

namespace mydev {

using Scalars = c10::ArrayRef<MydevScalar>;

inline const Region kAbsent{{}, at::ScalarType::Undefined};

// One of mydev_kernels.h, or any other that the driver has, for the device and dtype of a tensor.
class Kernel {
 public:
  Kernel(const char* name, const at::Tensor& first_operand);

  // Whether the driver has it.
  explicit operator bool() const { return handle_ != nullptr; }

  // Queues it on the current stream. An undefined tensor is an absent operand. Returns false, and
  // does nothing, if the driver lacks the kernel or declines the call, or an operand is not plain.
  [[nodiscard]] bool launch(at::TensorList inputs, at::TensorList outputs,
                            Scalars scalars = {}) const;
  // The same for an iterator's inputs and its one output.
  [[nodiscard]] bool launch(const at::TensorIteratorBase& iterator, Scalars scalars = {}) const;
  // The same for regions of plain operands, where making views of tensors would cost too much. An
  // absent operand is kAbsent.
  [[nodiscard]] bool launch(c10::ArrayRef<Region> operands, size_t input_count,
                            Scalars scalars) const;

 private:
  const char* name_;
  c10::DeviceIndex device_;
  MydevKernel handle_ = nullptr;
};

// A contiguous result on the device of `like`, without a trip through the dispatcher.
at::Tensor new_result(at::IntArrayRef shape, const at::Tensor& like);

// Whether a kernel can take the tensor as it is, beside `first_operand`.
bool is_plain_operand(const at::Tensor& tensor, const at::Tensor& first_operand);
// Whether each is undefined, or plain and of the dtype of `first_operand`.
bool are_plain_like(const at::Tensor& first_operand, at::TensorList tensors);

}  // namespace mydev
