// Ops that give a tensor its memory: empty, resize_, set_ and record_stream.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "core/activation.h"
#include "core/capabilities.h"
#include "memory/allocator.h"

namespace mydev {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool fills_uninitialized_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

template <class Make>
at::Tensor make_on(std::optional<at::Device> device, std::optional<at::ScalarType> dtype,
                   std::optional<bool> pin_memory, Make make) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard({kDeviceType, resolve(device)});
  check_dtype(current_device(), c10::dtype_or_default(dtype));
  at::Tensor tensor = make();
  if (fills_uninitialized_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  return make_on(device, dtype, pin_memory, [&] {
    return at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                     format);
  });
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  return make_on(device, dtype, pin_memory, [&] {
    return at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys,
                                             c10::dtype_or_default(dtype));
  });
}

// The storage grows first, so that running out of memory leaves the tensor as it was.
void set_geometry(const at::Tensor& self, at::IntArrayRef size, at::IntArrayRef stride,
                  int64_t offset) {
  at::detail::check_size_nonnegative(size);
  const bool contiguous = stride.empty();
  const size_t needed =
      contiguous ? at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset)
                 : at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset);
  if (c10::multiply_integers(size) != 0 && needed > self.storage().nbytes()) {
    resize_storage(*self.storage().unsafeGetStorageImpl(), needed);
  }
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  impl->set_storage_offset(offset);
  contiguous ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
}

const at::Tensor& resize_(const at::Tensor& self, at::IntArrayRef size,
                          std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
  const size_t old_size = self.storage().nbytes();
  if (self.sizes() != size) set_geometry(self, size, {}, self.storage_offset());
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_uninitialized_memory()) at::native::fill_resize_deterministic_(self, old_size);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage source, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(source), offset, size, stride);
  set_geometry(self, size, stride, offset);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, make_storage({nullptr, self.device()}, 0), 0, {0}, {});
}

// torch's own answer is no for a CPU and a device tensor. `param.data = t` would then raise, and
// Module.to() would make new parameters, which unties shared weights.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) &&
           (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return (is_dense(self) && is_dense(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// torch's copy-on-write works only with memory whose pointer is its own context, so this is eager.
at::Tensor lazy_clone(const at::Tensor& self) {
  return self.clone();
}

void record_stream(at::Tensor& self, at::Stream stream) {
  device_allocator()->recordStream(self.storage().data_ptr(), stream);
}

MYDEV_KERNELS(PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("record_stream", TORCH_FN(record_stream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

// The op is composite, so on other devices it is answered here, before tensor subclasses see it.
MYDEV_KERNELS(AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace
}  // namespace mydev
