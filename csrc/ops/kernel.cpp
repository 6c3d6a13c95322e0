#include "ops/kernel.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <c10/core/DeviceGuard.h>

#include <bit>

#include "core/stream_lock.h"
#include "memory/allocator.h"
#include "memory/segment.h"
#include "memory/snapshot.h"

namespace mydev {
namespace {

// As mydev_kernels.h uses the words.
bool is_any_t(at::ScalarType dtype) {
  return dtype <= at::kDouble || dtype == at::kBool || dtype == at::kBFloat16;
}

bool is_plain_on(c10::DeviceIndex device, const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.device().index() == device &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor.is_conj() && !tensor._is_zerotensor() && tensor.numel() != 0 &&
         tensor.dim() <= MYDEV_MAX_DIMS && abi_dtype(tensor.scalar_type()) != MYDEV_ABSENT;
}

c10::SmallVector<MydevOperand, 8> without_data(c10::ArrayRef<Region> regions) {
  c10::SmallVector<MydevOperand, 8> operands;
  for (const Region& region : regions) {
    operands.push_back({{},
                        abi_dtype(region.dtype),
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
    : Kernel(name, first_operand.device(), first_operand.scalar_type()) {}

Kernel::Kernel(const char* name, c10::Device device, at::ScalarType dtype)
    : name_(name), device_(device.index()) {
  if (device.is_privateuseone()) handle_ = find_kernel(device_, name, dtype);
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
  const auto shapes = without_data(operands);
  const auto ask = [&](auto slot) {
    return slot(device_, handle_, shapes.data(), shapes.size(), scalars.data(), scalars.size());
  };
  if (driver().kernel_accepts != nullptr && !ask(driver().kernel_accepts)) return false;
  const c10::Stream stream = current_stream(device_);
  const size_t size = driver().kernel_workspace != nullptr ? ask(driver().kernel_workspace) : 0;
  if (size == 0) {
    launch_kernel(name_, handle_, stream, operands, input_count, scalars);
    return true;
  }
  // The cache gives the block only to later work on this stream, so it may go back at once.
  const c10::DataPtr workspace = allocate(stream, size);
  std::vector<Region> all = operands.vec();
  all.push_back({{workspace.get(), size}, at::kByte, {static_cast<int64_t>(size)}, {1}});
  launch_kernel(name_, handle_, stream, all, input_count, scalars);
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

const char* lasting(const std::string& text) {
  static std::mutex mutex;
  static auto& texts = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return texts.insert(text).first->c_str();
}

const char* any_kernel_of(std::initializer_list<const char*> names) {
  return *std::find_if(names.begin(), names.end() - 1, driver_has_kernel);
}

bool can_cast(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ||
         (is_any_t(tensor.scalar_type()) && is_any_t(dtype) && Kernel(MYDEV_CAST, tensor) &&
          Kernel(MYDEV_CAST, tensor.device(), dtype));
}

at::Tensor as_bits(const at::Tensor& tensor) {
  constexpr at::ScalarType kBySize[] = {at::kByte, at::kShort, at::kInt, at::kLong};
  return tensor.view(kBySize[std::countr_zero(tensor.itemsize())]);
}

bool is_plain_operand(const at::Tensor& tensor, const at::Tensor& first_operand) {
  return is_plain_on(first_operand.device().index(), tensor) && is_any_t(tensor.scalar_type());
}

bool are_plain_like(const at::Tensor& first_operand, at::TensorList tensors) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return !tensor.defined() ||
           (is_plain_operand(tensor, first_operand) && tensor.dtype() == first_operand.dtype());
  });
}

}  // namespace mydev
