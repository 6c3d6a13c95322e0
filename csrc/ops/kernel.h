// Launching the driver's kernels on tensors.
#pragma once

#include "core/capabilities.h"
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
  // `name` must last as long as the process.
  Kernel(const char* name, c10::Device device, at::ScalarType dtype);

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

// A copy that lasts as long as the process, for a kernel's name or a text scalar.
const char* lasting(const std::string& text);
// The first that the driver has, or else the last.
const char* any_kernel_of(std::initializer_list<const char*> names);
// Whether tensor.to(dtype) is at most one kernel.
bool can_cast(const at::Tensor& tensor, at::ScalarType dtype);
// A view as the integer dtype of the same size, which is at most 8 bytes.
at::Tensor as_bits(const at::Tensor& tensor);

// Whether a kernel of mydev_kernels.h can take the tensor as it is, beside `first_operand`.
bool is_plain_operand(const at::Tensor& tensor, const at::Tensor& first_operand);
// Whether each is undefined, or plain and of the dtype of `first_operand`.
bool are_plain_like(const at::Tensor& first_operand, at::TensorList tensors);

}  // namespace mydev
