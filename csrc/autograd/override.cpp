#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd.h>

#include "autograd/node.h"
#include "bridge/values.h"

namespace mydev {
namespace {

// A node keeps its op's number and plain values, since compiled autograd hashes what it keeps.
auto& overrides = *new std::vector<const Override*>;

enum Fact { kOp, kHasHooks, kDtypesAndShapes, kFirstArgument };

// Such a mode (torch.compile's tracer, say) would not see a kernel run.
bool is_under_a_mode() {
  return c10::impl::dispatch_mode_enabled();
}

// Under saved-tensor hooks, the op is one node that saves its inputs alone, whether or not a kernel
// runs. checkpoint needs the same tensors saved in both of its runs, of which a mode may cover just
// one; and what else forward keeps would not fit inputs that a hook has rounded.
bool has_saving_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

c10::SmallVector<int64_t, 32> dtypes_and_shapes(const Tensors& tensors) {
  c10::SmallVector<int64_t, 32> numbers;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    numbers.push_back(-1 - static_cast<int64_t>(tensor.scalar_type()));
    numbers.append(tensor.sizes().begin(), tensor.sizes().end());
  }
  return numbers;
}

Tensors as_tensors(const std::vector<c10::IValue>& results) {
  return c10::fmap(results, [](const c10::IValue& value) { return value.toTensor(); });
}

Tensors decompose(const Override& op, torch::jit::Stack arguments) {
  op.fall_back(arguments);
  return as_tensors(arguments);
}

// The gradient through torch's decomposition, which is differentiable and works in every mode.
Tensors differentiate_decomposition(const Override& op, const Backward& call,
                                    torch::jit::Stack arguments) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  // Aliases stop the nested backward at this op: it must not run the inputs' hooks, nor follow a
  // path from one input to another.
  Tensors sources, outputs, output_grads;
  for (size_t i = 0; i < call.wanted.size(); ++i) {
    c10::IValue& input = arguments[op.input_positions[i]];
    if (call.wanted[i]) input = sources.emplace_back(input.toTensor().alias());
  }
  const Tensors results = decompose(op, std::move(arguments));
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].requires_grad()) continue;
    outputs.push_back(results[i]);
    output_grads.push_back(call.grads[i]);
  }
  const Tensors found = torch::autograd::grad(outputs, sources, output_grads, create_graph,
                                              create_graph, /*allow_unused=*/true);
  Tensors grads(call.wanted.size());
  for (size_t i = 0, next = 0; i < grads.size(); ++i) {
    if (call.wanted[i]) grads[i] = found[next++];
  }
  return grads;
}

}  // namespace

bool must_decompose(const Tensors& tensors) {
  // torch.func refuses a C++ Function.
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  if (included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
      included.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode)) {
    return true;
  }
  return std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
    if (!tensor.defined()) return false;
    // A kernel needs real memory. A C++ Function has no forward-mode derivative.
    return !(tensor.key_set() & at::kTensorSubclassLike).empty() ||
           tensor.key_set().has(c10::DispatchKey::Functionalize) ||
           tensor._fw_grad(/*level=*/0).defined();
  });
}

Override::Override(const c10::OperatorHandle& op, bool has_backward, Node node)
    : op(op), has_backward_(has_backward), node_(node ? node : mydev::node<Override>) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].type()->isSubtypeOf(*c10::OptionalType::ofTensor()))
      input_positions.push_back(i);
  }
  if (has_backward) overrides.push_back(this);
}

void Override::run_with_autograd(torch::jit::Stack& stack) const {
  const Arguments arguments = torch::jit::last(stack, op.schema().arguments().size());
  Tensors inputs, defined;
  for (const size_t i : input_positions) {
    inputs.push_back(arguments[i].isTensor() ? arguments[i].toTensor() : at::Tensor());
    if (inputs.back().defined()) defined.push_back(inputs.back());
  }
  if (!has_backward_) {  // Such an op may have lists of tensors.
    for (const c10::IValue& value : arguments) {
      if (value.isList())
        for_each_tensor(value, [&](const at::Tensor& item) { defined.push_back(item); });
    }
  }
  if (!is_allowed() || must_decompose(defined)) return fall_back(stack);

  std::vector<c10::IValue> results;
  if (!at::GradMode::is_enabled() || std::ranges::none_of(defined, &at::Tensor::requires_grad)) {
    // The ops that a kernel calls count its writes and track its views.
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (!op.schema().hasAnyAliasInfo()) below_autograd.emplace();
    std::optional<Forward> forward = is_under_a_mode() ? std::nullopt : try_forward(arguments);
    if (forward) results = std::move(forward->results);
  } else if (has_backward_ && (!is_under_a_mode() || has_saving_hooks()) &&
             // The node saves every input, which autograd forbids for one from inference mode.
             std::ranges::none_of(defined, &at::Tensor::is_inference)) {
    results = c10::fmap<c10::IValue>(node_({*this, arguments, inputs, defined}));
  }
  if (results.empty()) return fall_back(stack);
  torch::jit::drop(stack, arguments.size());
  std::ranges::move(results, std::back_inserter(stack));
}

Tensors node_forward(AutogradContext* context, const Invocation& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const bool has_hooks = has_saving_hooks();
  const auto forward = is_under_a_mode() ? std::nullopt : call.op.try_forward(call.arguments);
  if (!forward && !has_hooks) return {};
  Tensors results =
      forward ? as_tensors(forward->results) : decompose(call.op, call.arguments.vec());

  Tensors kept = call.op.inputs_for_backward(call.inputs, has_hooks);
  for (size_t i = 0; i < kept.size(); ++i) {
    if (kept[i].is_same(call.inputs[i]) || !call.inputs[i].requires_grad()) continue;
    // A second derivative flows through it to the input's history, as that is now.
    namespace impl = torch::autograd::impl;
    impl::set_gradient_edge(kept[i], impl::gradient_edge(call.inputs[i]));
  }
  if (!has_hooks) kept.insert(kept.end(), forward->saved.begin(), forward->saved.end());

  // One entry, since each costs as much as a small kernel.
  c10::impl::GenericList facts(c10::AnyType::get());
  facts.reserve(kFirstArgument + call.arguments.size());
  facts.emplace_back(int64_t{std::ranges::find(overrides, &call.op) - overrides.begin()});
  facts.emplace_back(has_hooks);
  facts.emplace_back(at::IntArrayRef(dtypes_and_shapes(kept)));
  for (const c10::IValue& value : call.arguments)
    facts.push_back(value.isTensor() ? c10::IValue() : value);
  context->saved_data.emplace("facts", std::move(facts));
  context->save_for_backward(std::move(kept));
  return results;
}

Tensors node_backward(AutogradContext* context, const Tensors& grads) {
  const Arguments facts = context->saved_data.at("facts").toListRef();
  const Override& op = *overrides.at(facts[kOp].toInt());
  const Tensors kept = context->get_saved_variables();
  const size_t input_count = op.input_positions.size();

  Backward call{grads, {kept.begin() + input_count, kept.end()}, {}};
  torch::jit::Stack arguments = facts.slice(kFirstArgument).vec();
  for (size_t i = 0, edge = 0; i < input_count; ++i) {
    call.wanted.push_back(kept[i].defined() && context->needs_input_grad(edge++));
    if (kept[i].defined()) arguments[op.input_positions[i]] = kept[i];
  }

  // Grad mode is on only under create_graph=True. Saved-tensor hooks, or an assignment to .data,
  // may have changed what was saved.
  bool is_fused = !at::GradMode::is_enabled() && !is_under_a_mode() && !must_decompose(grads) &&
                  !must_decompose(kept) &&
                  std::ranges::equal(dtypes_and_shapes(kept), facts[kDtypesAndShapes].toListRef(),
                                     {}, {}, &c10::IValue::toInt);
  if (is_fused && facts[kHasHooks].toBool()) {
    std::optional<Forward> again = op.try_forward(arguments);
    is_fused = again.has_value();
    if (again) call.saved = std::move(again->saved);
  }
  std::optional<Tensors> found = is_fused ? op.try_backward(call, arguments) : std::nullopt;
  if (!found) found = differentiate_decomposition(op, call, std::move(arguments));

  // One for each defined input, then one for Fused::forward's other argument.
  Tensors results;
  for (size_t i = 0; i < input_count; ++i) {
    if (kept[i].defined()) results.push_back(found->at(i));
  }
  results.emplace_back();
  return results;
}

}  // namespace mydev
