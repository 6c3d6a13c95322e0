#include "memory/regions.h"

namespace mydev {
namespace {

size_t span_of(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  size_t elements = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) elements += (sizes[dim] - 1) * strides[dim];
  return elements;
}

[[noreturn, gnu::noinline]] void throw_storage_too_small(const at::Tensor& tensor, size_t needed) {
  TORCH_CHECK(false, backend_name(), ": a tensor of shape ", tensor.sizes(), " needs ", needed,
              " bytes, but its storage has ", tensor.storage().nbytes(),
              "; was the storage freed or resized?");
}

}  // namespace

Range range_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const char* data = static_cast<const char*>(storage.data());
  if (tensor.is_nested()) return {data, storage.nbytes(), tensor.is_cpu()};
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return {data, 0, tensor.is_cpu()};

  const size_t elements = tensor.is_contiguous() ? tensor.numel() : span_of(tensor);
  const size_t item = tensor.itemsize();
  const size_t offset = tensor.storage_offset() * item, size = elements * item;
  if (offset + size > storage.nbytes()) throw_storage_too_small(tensor, offset + size);
  return {data + offset, size, tensor.is_cpu()};
}

Region region_of(const at::Tensor& tensor, Region::Needs needs) {
  Region region{range_of(tensor), tensor.scalar_type()};
  region.needs = needs;
  if (region.on_host) region.host_storage = tensor.storage().unsafeGetStorageImpl();
  if (!tensor.is_nested()) {
    region.sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
    region.strides.assign(tensor.strides().begin(), tensor.strides().end());
  }
  return region;
}

Region bytes_of(const at::Tensor& tensor) {
  Region region{range_of(tensor)};
  region.holds = tensor.scalar_type();
  if (region.on_host) region.host_storage = tensor.storage().unsafeGetStorageImpl();
  return region;
}

}  // namespace mydev
