// A sparse tensor has no memory of its own. It is a shape and two or three dense tensors, its
// members, and those are what cross the bridge.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

namespace mydev {

// COO, or one of the compressed layouts.
inline bool is_sparse(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kKeys({c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr});
  return tensor.key_set().has_any(kKeys);
}

// The indices, then the values.
using Members = c10::SmallVector<at::Tensor, 3>;
Members members_of(const at::Tensor& sparse);

using Convert = c10::function_ref<at::Tensor(const at::Tensor&)>;

// Gives `to` the shape of `from`, and convert(member) for each member of `from`.
void assign_sparse(const at::Tensor& to, const at::Tensor& from, Convert convert);

// The same for a new tensor. convert() returns tensors on `device`.
at::Tensor sparse_on(c10::Device device, const at::Tensor& from, Convert convert);

}  // namespace mydev
