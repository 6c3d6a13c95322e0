#include <ATen/Dispatch.h>
#include <ATen/ops/fill.h>
#include <ATen/ops/zero.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "ops/native_call.h"
#include "runtime/activation.h"
#include "runtime/kernel.h"
#include "runtime/transfer.h"

namespace mydev {
namespace {

// Returns false where the driver's fill, which writes one run of bytes, does not fit.
bool fill_through_driver(const at::Tensor& self, const at::Scalar& value = 0) {
  const at::ScalarType dtype = self.scalar_type();
  const bool is_common = dtype <= at::kDouble || dtype == at::kBool || dtype == at::kBFloat16;
  if (!is_common || self.numel() == 0 || self.is_neg() || !self.is_non_overlapping_and_dense()) {
    return false;
  }
  range_of(self);  // Throws if the storage is too small.
  return AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, dtype, "fill_", [&] {
    const auto pattern = value.to<scalar_t>();
    return fill(current_stream(self.device().index()), self.mutable_data_ptr(), &pattern,
                sizeof(pattern), self.numel());
  });
}

NativeOp fill_op("aten::fill_.Scalar"), zero_op("aten::zero_");

// `value` is among the arguments of fill_, and not of zero_.
template <class... Value>
bool fill_natively(const NativeOp& op, const at::Tensor& self, const Value&... value) {
  if (!op.is_allowed()) return false;
  NativeCall call(op, self.scalar_type(), [&] { return Values{self, value...}; });
  if (!fill_through_driver(self, value...)) return false;
  call.finish(self);
  return true;
}

at::Tensor& fill_scalar(at::Tensor& self, const at::Scalar& value) {
  if (!fill_natively(fill_op, self, value)) run_bridged<at::_ops::fill__Scalar>(self, value);
  return self;
}

at::Tensor& fill_tensor(at::Tensor& self, const at::Tensor& value) {
  // As on CUDA, either side may be on any device.
  if (value.dim() == 0 && self.device() != value.device()) return self.fill_(value.item());
  run_bridged<at::_ops::fill__Tensor>(self, value);
  return self;
}

at::Tensor& zero_(at::Tensor& self) {
  if (!fill_natively(zero_op, self)) run_bridged<at::_ops::zero_>(self);
  return self;
}

MYDEV_KERNELS(PrivateUse1, m) {
  m.impl("fill_.Scalar", TORCH_FN(fill_scalar));
  m.impl("fill_.Tensor", TORCH_FN(fill_tensor));
  m.impl("zero_", TORCH_FN(zero_));
}

}  // namespace
}  // namespace mydev
