#include "bridge/sparse.h"

#define AT_PER_OPERATOR_HEADERS
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

namespace mydev {
namespace {

at::SparseTensorImpl& as_coo(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl& as_compressed(const at::Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

}  // namespace

Members members_of(const at::Tensor& sparse) {
  if (sparse.is_sparse()) return {as_coo(sparse).indices(), as_coo(sparse).values()};
  const at::SparseCsrTensorImpl& impl = as_compressed(sparse);
  return {impl.compressed_indices(), impl.plain_indices(), impl.values()};
}

void assign_sparse(const at::Tensor& to, const at::Tensor& from, Convert convert) {
  Members members = members_of(from);
  for (at::Tensor& member : members) member = convert(member);
  if (from.is_sparse()) {
    at::SparseTensorImpl& impl = as_coo(to);
    impl.raw_resize_(as_coo(from).sparse_dim(), as_coo(from).dense_dim(), from.sizes());
    impl.indices_ = members[0];
    impl.values_ = members[1];
    impl.set_coalesced(as_coo(from).coalesced());
  } else {
    as_compressed(to).set_layout(from.layout());
    as_compressed(to).set_member_tensors(members[0], members[1], members[2], from.sizes());
  }
}

at::Tensor sparse_on(c10::Device device, const at::Tensor& from, Convert convert) {
  // A new COO tensor takes the current device for its own.
  const c10::DeviceGuard guard(device);
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(from.scalar_type(), from.layout(), device));
  at::Tensor made = from.is_sparse()
                        ? at::detail::make_tensor<at::SparseTensorImpl>(keys, from.dtype())
                        : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                              keys, device, from.layout(), from.dtype());
  made._set_conj(from.is_conj());
  made._set_neg(from.is_neg());
  assign_sparse(made, from, convert);
  return made;
}

}  // namespace mydev
