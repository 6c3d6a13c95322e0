#include <ATen/Dispatch.h>
#include <ATen/ops/fill.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "memory/transfer.h"
#include "ops/native.h"

namespace mydev {
namespace {

// The driver's fill writes one run of bytes.
Maybe fill_scalar(const at::Tensor& self, const at::Scalar& value) {
  const at::ScalarType dtype = self.scalar_type();
  const bool is_common = dtype <= at::kDouble || dtype == at::kBool || dtype == at::kBFloat16;
  if (!is_common || self.numel() == 0 || self.is_neg() || !self.is_non_overlapping_and_dense()) {
    return std::nullopt;
  }
  const bool is_filled =
      AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, dtype, "fill_", [&] {
        const auto pattern = value.to<scalar_t>();
        return fill(current_stream(self.device().index()), bytes_of(self), &pattern,
                    sizeof(pattern));
      });
  return is_filled ? Maybe(self) : std::nullopt;
}

Maybe fill_zeros(const at::Tensor& self) {
  return fill_scalar(self, 0);
}

at::Tensor& fill_tensor(at::Tensor& self, const at::Tensor& value) {
  // As on CUDA, either side may be on any device.
  if (value.dim() == 0 && self.device() != value.device()) return self.fill_(value.item());
  run_bridged<at::_ops::fill__Tensor>(self, value);
  return self;
}

MYDEV_NATIVE("fill_.Scalar", fill_scalar, nullptr);
MYDEV_NATIVE("zero_", fill_zeros, nullptr);

MYDEV_KERNELS(PrivateUse1, m) {
  m.impl("fill_.Tensor", TORCH_FN(fill_tensor));
}

}  // namespace
}  // namespace mydev
