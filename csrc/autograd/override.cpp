#include "autograd/override.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd.h>

#include "runtime/kernel.h"

namespace mydev {
namespace {

// The gradient through torch's decomposition, which is differentiable and works in every mode.
Tensors differentiate_decomposition(const FusedOp& op, const at::Tensor& grad, Tensors inputs,
                                    const std::vector<bool>& wanted) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // Aliases stop the nested backward at this op: it must not run the inputs' hooks, nor follow a
  // path from one input to another.
  Tensors sources;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (wanted[i]) sources.push_back(inputs[i] = inputs[i].alias());
  }
  const Tensors found = torch::autograd::grad({op.decompose(inputs)}, sources, {grad},
                                              /*retain_graph=*/create_graph, create_graph);
  Tensors grads(inputs.size());
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (wanted[i]) grads[i] = found[next++];
  }
  return grads;
}

}  // namespace

bool detail::must_decompose(const Tensors& tensors) {
  // torch.func refuses a C++ Function.
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  if (included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
      included.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode)) {
    return true;
  }
  return std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
    if (!tensor.defined()) return false;
    // A kernel needs real memory, and a dispatch mode (torch.compile's tracer, say) would not see
    // it run. A C++ Function has no forward-mode derivative.
    return at::isTensorSubclassLike(tensor) ||
           tensor.key_set().has(c10::DispatchKey::Functionalize) ||
           tensor._fw_grad(/*level=*/0).defined();
  });
}

at::Tensor detail::forward(torch::autograd::AutogradContext* context, const Tensors& inputs,
                           c10::intrusive_ptr<FusedOp> op) {
  const auto [output, saved] = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return op->forward(inputs);
  }();
  Tensors kept = inputs;
  kept.insert(kept.end(), saved.begin(), saved.end());
  context->save_for_backward(std::move(kept));
  context->saved_data["input_count"] = static_cast<int64_t>(inputs.size());
  context->saved_data["op"] = c10::IValue::make_capsule(std::move(op));
  return output;
}

Tensors detail::backward(torch::autograd::AutogradContext* context, const at::Tensor& grad) {
  const auto op =
      c10::static_intrusive_pointer_cast<FusedOp>(context->saved_data["op"].toCapsule());
  const Tensors kept = context->get_saved_variables();
  const auto first_saved = kept.begin() + context->saved_data["input_count"].toInt();
  const Tensors inputs(kept.begin(), first_saved), saved(first_saved, kept.end());

  std::vector<bool> wanted;
  size_t edge = 0;
  for (const at::Tensor& input : inputs) {
    wanted.push_back(input.defined() && context->needs_input_grad(edge++));
  }

  // Grad mode is on only under create_graph=True. Saved-tensor hooks may have changed the inputs.
  const bool fused = !at::GradMode::is_enabled() && !must_decompose({grad}) &&
                     !must_decompose(kept) && is_plain_operand(grad, inputs[0]) &&
                     op->supports(inputs);
  const Tensors grads = fused ? op->backward(grad, inputs, saved, wanted)
                              : differentiate_decomposition(*op, grad, inputs, wanted);

  // One for each defined input, then one for each of Override::forward's other two arguments.
  Tensors results;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) results.push_back(grads[i]);
  }
  results.resize(results.size() + 2);
  return results;
}

}  // namespace mydev
