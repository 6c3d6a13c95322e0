// Gives a FusedOp its kernel under AutogradPrivateUse1. docs/overrides.md is the guide.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ops/fused_op.h"

namespace mydev {
namespace detail {

bool must_decompose(const Tensors& tensors);
at::Tensor forward(torch::autograd::AutogradContext* context, const Tensors& inputs,
                   c10::intrusive_ptr<FusedOp> op);
Tensors backward(torch::autograd::AutogradContext* context, const at::Tensor& grad);

}  // namespace detail

// A template only so that the op's name shows in grad_fn, in profiles and in anomaly reports.
template <class Op>
struct Fused : torch::autograd::Function<Fused<Op>> {
  // Autograd tracks `defined_inputs`, since it takes no undefined tensor in a list.
  static at::Tensor forward(torch::autograd::AutogradContext* context,
                            at::TensorList /*defined_inputs*/, const Tensors* inputs,
                            c10::intrusive_ptr<FusedOp> op) {
    return detail::forward(context, *inputs, std::move(op));
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    return detail::backward(context, grads[0]);
  }
};

// Runs the op fused where that is right in every respect, and else as torch would.
template <class Op>
at::Tensor run_with_autograd(c10::intrusive_ptr<Op> op, const Tensors& inputs) {
  if (detail::must_decompose(inputs) || !op->supports(inputs)) return op->decompose(inputs);
  Tensors defined;
  std::ranges::copy_if(inputs, std::back_inserter(defined), &at::Tensor::defined);
  return Fused<Op>::apply(at::TensorList(defined), &inputs,
                          c10::intrusive_ptr<FusedOp>(std::move(op)));
}

}  // namespace mydev
