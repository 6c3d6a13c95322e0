#include "runtime/kernel.h"

#include "runtime/segment.h"

namespace mydev {
namespace {

// MYDEV_ABSENT if the ABI has no such dtype.
MydevDtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kLong:
      return MYDEV_INT64;
    case at::kHalf:
      return MYDEV_FLOAT16;
    case at::kBFloat16:
      return MYDEV_BFLOAT16;
    case at::kFloat:
      return MYDEV_FLOAT32;
    case at::kDouble:
      return MYDEV_FLOAT64;
    default:
      return MYDEV_ABSENT;
  }
}

MydevOperand operand_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const Range range = range_of(tensor);
  return {locate(range.address, range.size).for_driver(), dtype_of(tensor),
          static_cast<int32_t>(tensor.dim()), tensor.sizes().data(), tensor.strides().data()};
}

std::vector<Range> ranges_of(at::TensorList tensors) {
  std::vector<Range> ranges;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) ranges.push_back(range_of(tensor));
  }
  return ranges;
}

}  // namespace

Range range_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const char* data = static_cast<const char*>(storage.data());
  if (tensor.is_nested()) return {data, storage.nbytes(), tensor.is_cpu()};
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return {data, 0, tensor.is_cpu()};

  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  size_t elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) elements += (sizes[dim] - 1) * strides[dim];
  const size_t offset = tensor.storage_offset() * tensor.itemsize();
  const size_t size = elements * tensor.itemsize();
  TORCH_CHECK(offset + size <= storage.nbytes(), "mydev: a tensor of shape ", sizes, " needs ",
              offset + size, " bytes, but its storage has ", storage.nbytes(),
              "; was the storage freed or resized?");
  return {data + offset, size, tensor.is_cpu()};
}

Kernel::Kernel(const char* name, const at::Tensor& first_operand)
    : name_(name), device_(first_operand.device().index()) {
  const MydevDtype dtype = dtype_of(first_operand);
  if (driver().kernel_find != nullptr && dtype != MYDEV_ABSENT) {
    handle_ = driver().kernel_find(device_, name, dtype);
  }
}

void Kernel::launch(at::TensorList inputs, at::TensorList outputs,
                    c10::ArrayRef<MydevScalar> scalars) const {
  c10::SmallVector<MydevOperand, 8> operands;
  for (const at::Tensor& tensor : inputs) operands.push_back(operand_of(tensor));
  for (const at::Tensor& tensor : outputs) operands.push_back(operand_of(tensor));

  const c10::Stream stream = current_stream(device_);
  mydev::launch(
      [&] {
        return Launch{Launch::Kind::kKernel, name_, stream, ranges_of(inputs), ranges_of(outputs)};
      },
      [&](Launch*) {
        check(driver().kernel_launch(handle_of(stream), handle_, operands.data(), operands.size(),
                                     scalars.data(), scalars.size()));
      });
}

bool is_plain_operand(const at::Tensor& tensor, const at::Tensor& first_operand) {
  return tensor.is_privateuseone() && tensor.device() == first_operand.device() &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.numel() != 0 && dtype_of(tensor) != MYDEV_ABSENT;
}

}  // namespace mydev
