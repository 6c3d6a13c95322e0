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

// Each op derives an empty struct from this, whose name shows in grad_fn and in profiles.
template <class Named>
struct Override : torch::autograd::Function<Named> {
  // Runs the op fused where that is right in every respect, and else as torch would.
  static at::Tensor run(c10::intrusive_ptr<FusedOp> op, const Tensors& inputs) {
    if (detail::must_decompose(inputs) || !op->supports(inputs)) return op->decompose(inputs);
    Tensors defined;
    std::ranges::copy_if(inputs, std::back_inserter(defined), &at::Tensor::defined);
    return Named::apply(at::TensorList(defined), &inputs, std::move(op));
  }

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

}  // namespace mydev
