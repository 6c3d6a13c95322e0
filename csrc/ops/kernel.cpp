#include "ops/kernel.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <c10/core/DeviceGuard.h>

#include "core/stream_lock.h"
#include "memory/allocator.h"
#include "memory/segment.h"
#include "memory/snapshot.h"

namespace mydev {
namespace {

// MYDEV_ABSENT if the ABI has no such dtype.
MydevDtype dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kByte:
      return MYDEV_UINT8;
    case at::kShort:
      return MYDEV_INT16;
    case at::kInt:
      return MYDEV_INT32;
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

bool is_plain_on(c10::DeviceIndex device, const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.device().index() == device &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.numel() != 0 && tensor.dim() <= MYDEV_MAX_DIMS &&
         dtype_of(tensor.scalar_type()) != MYDEV_ABSENT;
}

c10::SmallVector<MydevOperand, 8> without_data(c10::ArrayRef<Region> regions) {
  c10::SmallVector<MydevOperand, 8> operands;
  for (const Region& region : regions) {
    operands.push_back({{},
                        dtype_of(region.dtype),
                        static_cast<int32_t>(region.sizes.size()),
                        region.sizes.data(),
                        region.strides.data()});
  }
  return operands;
}

void launch_kernel(const char* name, MydevKernel kernel, c10::Stream stream,
                   c10::ArrayRef<Region> regions, size_t input_count, Scalars scalars) {
  for (size_t i = input_count; i < regions.size(); ++i) before_write(regions[i]);
  const StreamLock lock(stream);
  auto operands = without_data(regions);
  for (size_t i = 0; i < regions.size(); ++i) {
    if (regions[i].size != 0)
      operands[i].data = locate(regions[i].address, regions[i].size).for_driver();
  }
  launch(
      [&] {
        Launch described{Launch::Kind::kKernel, name, stream};
        for (size_t i = 0; i < regions.size(); ++i) {
          auto& accesses = i < input_count ? described.reads : described.writes;
          if (regions[i].size != 0) accesses.push_back(regions[i]);
        }
        return described;
      },
      [&](Launch* described) {
        check(driver().kernel_launch(handle_of(stream), kernel, operands.data(), operands.size(),
                                     scalars.data(), scalars.size()));
        if (!wants_replay(described)) return;
        // Regions need no tensor, so a replay can keep them.
        described->replay = [=, regions = regions.vec(), scalars = scalars.vec()](c10::Stream on) {
          launch_kernel(name, kernel, on, regions, input_count, scalars);
        };
      });
}

}  // namespace

Kernel::Kernel(const char* name, const at::Tensor& first_operand)
    : name_(name), device_(first_operand.device().index()) {
  const MydevDtype dtype = dtype_of(first_operand.scalar_type());
  if (driver().kernel_find != nullptr && dtype != MYDEV_ABSENT &&
      first_operand.is_privateuseone()) {
    handle_ = driver().kernel_find(device_, name, dtype);
  }
}

bool Kernel::launch(at::TensorList inputs, at::TensorList outputs, Scalars scalars) const {
  using enum Region::Needs;
  c10::SmallVector<Region, 8> regions;
  for (const auto& [tensors, needs] : {std::pair(inputs, kAll), std::pair(outputs, kNothing)}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && !is_plain_on(device_, tensor)) return false;
      regions.push_back(tensor.defined() ? region_of(tensor, needs) : kAbsent);
    }
  }
  return launch(regions, inputs.size(), scalars);
}

bool Kernel::launch(c10::ArrayRef<Region> operands, size_t input_count, Scalars scalars) const {
  if (handle_ == nullptr) return false;
  if (driver().kernel_accepts != nullptr &&
      !driver().kernel_accepts(device_, handle_, without_data(operands).data(), operands.size(),
                               scalars.data(), scalars.size())) {
    return false;
  }
  launch_kernel(name_, handle_, current_stream(device_), operands, input_count, scalars);
  return true;
}

bool Kernel::launch(const at::TensorIteratorBase& iterator, Scalars scalars) const {
  // The iterator has merged what dimensions it can, and has the fastest first.
  const std::vector<int64_t> sizes(iterator.shape().rbegin(), iterator.shape().rend());
  c10::SmallVector<at::Tensor, 4> operands;
  for (int i = 0; i < iterator.ntensors(); ++i) {
    std::vector<int64_t> strides(iterator.strides(i).rbegin(), iterator.strides(i).rend());
    for (int64_t& stride : strides) stride /= iterator.element_size(i);
    operands.push_back(iterator.tensor(i).as_strided(sizes, strides));
  }
  return launch(at::TensorList(operands).slice(1), operands[0], scalars);
}

at::Tensor new_result(at::IntArrayRef shape, const at::Tensor& like) {
  const c10::DeviceGuard guard(like.device());
  return at::detail::empty_generic(shape, device_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   like.scalar_type(), std::nullopt);
}

bool is_plain_operand(const at::Tensor& tensor, const at::Tensor& first_operand) {
  return is_plain_on(first_operand.device().index(), tensor);
}

bool are_plain_like(const at::Tensor& first_operand, at::TensorList tensors) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return !tensor.defined() ||
           (is_plain_operand(tensor, first_operand) && tensor.dtype() == first_operand.dtype());
  });
}

}  // namespace mydev
