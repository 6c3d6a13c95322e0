#pragma once

#include "ops/fused_op.h"

namespace mydev {

// aten::rms_norm. The inputs are input and weight.
class RmsNorm final : public FusedOp {
 public:
  RmsNorm(c10::SymIntArrayRef normalized_shape, std::optional<double> eps)
      : normalized_shape_(normalized_shape.vec()), eps_(eps) {}

  const NativeOp& op() const override;
  Values arguments(const Tensors& inputs) const override;
  at::Tensor decompose(const Tensors& inputs) const override;
  bool supports(const Tensors& inputs) const override;
  Forward forward(const Tensors& inputs) const override;
  Tensors backward(const at::Tensor& grad, const Tensors& inputs, const Tensors& saved,
                   const std::vector<bool>& wanted) const override;

 private:
  at::Tensor as_rows(const at::Tensor& tensor) const;

  std::vector<c10::SymInt> normalized_shape_;
  std::optional<double> eps_;
};

}  // namespace mydev
