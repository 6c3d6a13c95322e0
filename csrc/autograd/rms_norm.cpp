#include "ops/rms_norm.h"

#include <torch/library.h>

#include "autograd/override.h"
#include "runtime/activation.h"

namespace mydev {

struct FusedRmsNorm
    : Override<FusedRmsNorm, RmsNorm, std::vector<c10::SymInt>, std::optional<double>> {};

static at::Tensor rms_norm(const at::Tensor& input, c10::SymIntArrayRef normalized_shape,
                           const std::optional<at::Tensor>& weight, std::optional<double> eps) {
  return FusedRmsNorm::run({input, weight.value_or(at::Tensor())}, normalized_shape.vec(), eps);
}

MYDEV_KERNELS(AutogradPrivateUse1, m) {
  m.impl("rms_norm", TORCH_FN(rms_norm));
}

}  // namespace mydev
