#include "ops/cross_entropy.h"

#include <torch/library.h>

#include "autograd/override.h"
#include "runtime/activation.h"

namespace mydev {

struct FusedCrossEntropy : Override<FusedCrossEntropy, CrossEntropy, int64_t, c10::SymInt, double> {
};

static at::Tensor cross_entropy_loss(const at::Tensor& logits, const at::Tensor& target,
                                     const std::optional<at::Tensor>& weight, int64_t reduction,
                                     c10::SymInt ignore_index, double label_smoothing) {
  return FusedCrossEntropy::run({logits, target, weight.value_or(at::Tensor())}, reduction,
                                std::move(ignore_index), label_smoothing);
}

MYDEV_KERNELS(AutogradPrivateUse1, m) {
  m.impl("cross_entropy_loss", TORCH_FN(cross_entropy_loss));
}

}  // namespace mydev
