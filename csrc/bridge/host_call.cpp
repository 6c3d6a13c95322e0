#include "bridge/host_call.h"

#include <ATen/NestedTensorImpl.h>
#include <c10/core/InferenceMode.h>

#include "bridge/spares.h"
#include "bridge/sparse.h"
#include "core/capabilities.h"
#include "core/stand_in.h"
#include "memory/allocator.h"

namespace mydev {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

at::Tensor nested_on(c10::Storage storage, const at::Tensor& like) {
  const bool on_host = storage.device_type() == at::kCPU;
  const DispatchKeySet keys(
      {on_host ? DispatchKey::NestedTensorCPU : DispatchKey::NestedTensorPrivateUse1,
       DispatchKey::AutogradNestedTensor});
  // A nested tensor's shape is three CPU tensors, which must not hold on to device memory.
  const Redirect host_memory(std::nullopt);
  const auto* impl = at::native::get_nested_tensor_impl(like);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      std::move(storage), keys, like.dtype(), impl->get_nested_sizes().clone(),
      impl->get_nested_strides().clone(), impl->get_storage_offsets().clone());
}

at::Tensor make_alias(const c10::Storage& storage, const at::Tensor& tensor) {
  at::Tensor alias = is_plain(tensor) ? Spares<at::Tensor>::take() : at::Tensor();
  if (!alias.defined()) {
    // An inference tensor could not serve a later call outside that mode.
    const c10::InferenceMode normal_tensor(false);
    return same_view_on(storage, tensor);
  }
  alias.unsafeGetTensorImpl()->set_storage_and_dtype(storage, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

bool same_geometry(const at::Tensor& a, const at::Tensor& b) {
  return a.is_nested() || (a.sizes() == b.sizes() && a.strides() == b.strides() &&
                           a.storage_offset() == b.storage_offset());
}

}  // namespace

at::Tensor same_view_on(c10::Storage storage, const at::Tensor& like) {
  if (like.is_nested()) return nested_on(std::move(storage), like);

  const DispatchKeySet backend(storage.device_type() == at::kCPU ? DispatchKey::CPU
                                                                 : DispatchKey::PrivateUse1);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), backend | (like.key_set() & kValueBits), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) {
    view.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return view;
}

bool relabel(const at::Tensor& result, c10::Device device) {
  check_dtype(device.index(), result.scalar_type());
  c10::TensorImpl* impl = result.unsafeGetTensorImpl();
  const bool is_fresh = result.use_count() == 1 && result.storage().use_count() == 1 &&
                        impl->autograd_meta() == nullptr && !result.is_nested();
  if (!is_fresh) return false;
  c10::StorageImpl& storage = *result.storage().unsafeGetStorageImpl();
  c10::DataPtr data = take_redirected(storage.mutable_data_ptr());
  if (!data) return false;
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_allocator(device_allocator());
  impl->set_storage_keep_dtype(result.storage());  // Makes the tensor look up its device again.
  impl->_change_backend_component_keys(device);
  return true;
}

HostCall::HostCall(c10::Stream stream)
    : device_(stream.device()),
      memory_(stream),
      // See Note [A card's memory].
      redirect_(memory_.is_mapped() && !counts_as_card ? std::optional(stream) : std::nullopt) {}

HostCall::~HostCall() {
  for (Entry& entry : aliases_) {
    at::Tensor& alias = entry.alias;
    c10::TensorImpl* impl = alias.unsafeGetTensorImpl();
    if (alias.use_count() != 1 || alias.weak_use_count() != 1 || !is_plain(alias) ||
        impl->autograd_meta() != nullptr) {
      continue;
    }
    impl->release_resources();  // Lets go of the storage.
    Spares<at::Tensor>::give(std::move(alias));
  }
}

at::Tensor HostCall::host_alias(c10::MaybeOwned<at::Tensor> tensor, bool writes) {
  const bool sparse = is_sparse(*tensor);
  // Before the look-up, since members that got an alias for reading may now be written too.
  at::Tensor alias = sparse ? alias_members(*tensor, writes) : at::Tensor();
  if (Entry* entry = aliases_.find(tensor->unsafeGetTensorImpl())) {
    entry->writes |= writes;
    return entry->alias;
  }
  if (!sparse) alias = make_alias(memory_.host_alias(*tensor), *tensor);
  return aliases_.add({std::move(tensor), std::move(alias), writes}).alias;
}

at::Tensor HostCall::alias_members(const at::Tensor& sparse, bool writes) {
  const c10::InferenceMode normal_tensor(false);
  return sparse_on(at::kCPU, sparse, [&](const at::Tensor& member) {
    return host_alias(c10::MaybeOwned<at::Tensor>::owned(std::in_place, member), writes);
  });
}

void HostCall::write_back() {
  memory_.apply_resizes();
  for (const auto& [device, alias, writes] : aliases_) {
    if (!writes) continue;
    const at::Tensor& tensor = *device;
    if (is_sparse(tensor)) {
      // The kernel may have put in new members, on new memory or on that of the old ones.
      assign_sparse(tensor, alias, [&](const at::Tensor& member) {
        at::Tensor adopted = as_device_tensor(member);
        memory_.write_back(adopted, member);
        return adopted;
      });
      continue;
    }
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    // Some kernels compute into a tensor of their own, and set_() their output to it.
    c10::Storage storage = memory_.as_device_storage(alias.storage());
    if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(std::move(storage));
    if (!same_geometry(tensor, alias)) {
      impl->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
    if (alias.is_conj() != tensor.is_conj()) impl->_set_conj(alias.is_conj());
    if (alias.is_neg() != tensor.is_neg()) impl->_set_neg(alias.is_neg());
    memory_.write_back(tensor, alias);
  }
}

at::Tensor HostCall::as_device_tensor(at::Tensor result) {
  if (!result.defined() || !result.is_cpu()) return result;
  for (const Entry& entry : aliases_) {
    if (entry.alias.is_same(result)) return *entry.device;
  }
  if (is_sparse(result)) [[unlikely]] {
    return sparse_on(device_, result,
                     [&](const at::Tensor& member) { return as_device_tensor(member); });
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == at::kStrided && !result.is_quantized(), backend_name(),
      " has no quantized or oneDNN tensors, and the result would be ", result.toString());

  if (relabel(result, device_)) return result;
  return same_view_on(memory_.as_device_storage(result.storage()), result);
}

}  // namespace mydev
