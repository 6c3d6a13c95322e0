// Only the product with h has to wait for the step before. The input's share of the gates and the
// weights' gradients are large products, each over many steps.

#include "ops/recurrent_layer.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gru_cell.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_cell.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "autograd/node.h"
#include "ops/native.h"

namespace mydev {

struct FusedRecurrentLayer;

namespace {

// Both ops have the same arguments. A GRU has no c, neither there nor among its results.
constexpr const char* kLayerOps[] = {"mydev::gru_layer", "mydev::lstm_layer"};
constexpr const char* kLayerArguments =
    "(Tensor input, Tensor h, Tensor? c, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, "
    "int[] batch_sizes, bool is_reversed, bool for_backward)";

struct Layer {
  explicit Layer(Arguments all)
      : input(all[0].toTensor()),
        h(all[1].toTensor()),
        c(detail::unbox<at::Tensor>(all[2])),
        w_ih(all[3].toTensor()),
        w_hh(all[4].toTensor()),
        b_ih(detail::unbox<at::Tensor>(all[5])),
        b_hh(detail::unbox<at::Tensor>(all[6])),
        batch_sizes(all[7].toIntVector()),
        is_reversed(all[8].toBool()),
        for_backward(all[9].toBool()) {}

  // Consecutive steps, and the kernels' scalars for them.
  struct Chunk {
    int64_t first, rows;
    std::vector<MydevScalar> scalars;

    at::Tensor of(const at::Tensor& all) const {
      return all.defined() ? all.narrow(0, first, rows) : all;
    }
  };

  // A chunk's gates are a temporary. So it is a small part of the rows, or no larger than w_hh.
  std::vector<Chunk> chunks(bool is_backward) const {
    const int64_t enough = std::max({input.size(0) / 8, h.size(1), int64_t{256}});
    std::vector<Chunk> all;
    int64_t first = 0;
    for (const int64_t rows : batch_sizes) {
      if (first == 0 || all.back().rows >= enough)
        all.push_back({first, 0, {{.integer = is_reversed}}});
      all.back().rows += rows, first += rows;
      all.back().scalars.push_back({.integer = rows});
    }
    if (is_backward != is_reversed) std::ranges::reverse(all);
    return all;
  }

  at::Tensor wide_copy(const at::Tensor& x) const {
    if (!x.defined()) return x;
    return at::empty(x.sizes(), x.options().dtype(at::toOpMathType(x.scalar_type()))).copy_(x);
  }

  at::Tensor rounded(const at::Tensor& x) const { return x.defined() ? x.to(input.dtype()) : x; }

  const at::Tensor &input, &h, &c, &w_ih, &w_hh, &b_ih, &b_hh;
  const std::vector<int64_t> batch_sizes;
  const bool is_reversed, for_backward;
};

at::Tensor contiguous_if_any(const at::Tensor& x) {
  return x.defined() ? x.contiguous() : x;
}

// Calls cell(a step's rows, their states) for the new states. Returns the outputs and last states.
template <class Cell>
Tensors step_by_step(Tensors steps, Tensors states, bool is_reversed, const Cell& cell) {
  for (size_t i = 0; i < steps.size(); ++i) {
    at::Tensor& step = steps[is_reversed ? steps.size() - 1 - i : i];
    const int64_t rows = step.size(0), resting = states[0].size(0) - rows;
    const auto active = [&](const at::Tensor& state) { return state.narrow(0, 0, rows); };
    const Tensors fresh = cell(step, resting == 0 ? states : c10::fmap(states, active));
    for (size_t s = 0; s < states.size(); ++s) {
      states[s] = resting == 0 ? fresh[s] : at::cat({fresh[s], states[s].narrow(0, rows, resting)});
    }
    step = fresh[0];
  }
  states.insert(states.begin(), at::cat(steps));
  return states;
}

void layer_by_cells(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const torch::jit::Stack arguments = torch::jit::pop(*stack, 10);
  const Layer l(arguments);
  const auto cell = [&](const at::Tensor& x, const Tensors& states) {
    if (!l.c.defined()) return Tensors{at::gru_cell(x, states[0], l.w_ih, l.w_hh, l.b_ih, l.b_hh)};
    const auto [h, c] = at::lstm_cell(x, states, l.w_ih, l.w_hh, l.b_ih, l.b_hh);
    return Tensors{h, c};
  };
  const Tensors states = l.c.defined() ? Tensors{l.h, l.c} : Tensors{l.h};
  std::ranges::move(
      step_by_step(l.input.split_with_sizes(l.batch_sizes), states, l.is_reversed, cell),
      std::back_inserter(*stack));
}

std::optional<Forward> layer_forward(Arguments arguments) {
  const Layer l(arguments);
  const Kernel kernel(MYDEV_RECURRENT_FORWARD, l.input);
  if (!kernel || !are_plain_like(l.input, {l.input, l.h, l.c, l.w_ih, l.w_hh, l.b_ih, l.b_hh})) {
    return std::nullopt;
  }
  const auto rows_of = [&](int64_t width) { return new_result({l.input.size(0), width}, l.input); };
  const int64_t hidden = l.h.size(1), width = l.w_hh.size(0);
  const at::Tensor output = rows_of(hidden), h = l.wide_copy(l.h), c = l.wide_copy(l.c);
  const at::Tensor weight = l.w_hh.contiguous(), bias = contiguous_if_any(l.b_hh);
  const Tensors saved =
      l.for_backward ? Tensors{rows_of(width), rows_of(hidden), rows_of(hidden)} : Tensors(3);

  for (const Layer::Chunk& chunk : l.chunks(false)) {
    const at::Tensor gates = chunk.of(saved[0]), x = chunk.of(l.input);
    at::Tensor projected = l.for_backward ? gates : new_result({chunk.rows, width}, l.input);
    l.b_ih.defined() ? at::addmm_out(projected, l.b_ih, x, l.w_ih.t())
                     : at::mm_out(projected, x, l.w_ih.t());
    if (!kernel.launch({projected, weight, bias, h, c},
                       {chunk.of(output), h, c, gates, chunk.of(saved[1]), chunk.of(saved[2])},
                       chunk.scalars)) {
      return std::nullopt;
    }
  }
  Forward forward{{output, l.rounded(h)}, saved};
  if (c.defined()) forward.results.emplace_back(l.rounded(c));
  return forward;
}

// The total is float32 if the terms are halves.
void add_term(at::Tensor& total, const at::Tensor& term) {
  total = total.defined() ? total.add_(term) : term.to(at::toOpMathType(term.scalar_type()));
}

void add_product_term(at::Tensor& total, const at::Tensor& a, const at::Tensor& b) {
  if (!total.defined() || total.dtype() != a.dtype()) return add_term(total, a.mm(b));
  total.addmm_(a, b);
}

std::optional<Tensors> layer_backward(const Backward& call, Arguments arguments) {
  const Layer l(arguments);
  const Kernel kernel(MYDEV_RECURRENT_BACKWARD, l.input);
  if (!kernel || !l.for_backward) return std::nullopt;
  const bool is_lstm = l.c.defined();
  const at::Tensor weight = l.w_hh.contiguous();
  at::Tensor input, h, c, w_ih, w_hh, b_ih, b_hh;  // Their gradients.
  if (call.wanted[0]) input = new_result(l.input.sizes(), l.input);
  h = l.wide_copy(call.grads[1]);
  if (is_lstm) c = l.wide_copy(call.grads[2]);

  for (const Layer::Chunk& chunk : l.chunks(true)) {
    const at::Tensor gates = chunk.of(call.saved[0]), previous = chunk.of(call.saved[1]);
    const at::Tensor projected = new_result(gates.sizes(), gates);
    const at::Tensor hidden = is_lstm ? projected : new_result(gates.sizes(), gates);
    if (!kernel.launch({chunk.of(call.grads[0]).contiguous(), weight, gates, previous,
                        chunk.of(call.saved[2]), h, c},
                       {h, c, projected, is_lstm ? at::Tensor() : hidden}, chunk.scalars)) {
      return std::nullopt;
    }
    if (at::Tensor part = chunk.of(input); part.defined()) at::mm_out(part, projected, l.w_ih);
    if (call.wanted[3]) add_product_term(w_ih, projected.t(), chunk.of(l.input));
    if (call.wanted[4]) add_product_term(w_hh, hidden.t(), previous);
    if (call.wanted[5] || call.wanted[6]) add_term(b_ih, projected.sum(0));
    if (call.wanted[6] && !is_lstm) add_term(b_hh, hidden.sum(0));
  }
  if (call.wanted[6] && is_lstm) b_hh = b_ih.clone();
  Tensors grads{input, h, c, w_ih, w_hh, b_ih, b_hh};
  for (size_t i = 0; i < grads.size(); ++i)
    grads[i] = call.wanted[i] ? l.rounded(grads[i]) : at::Tensor();
  return grads;
}

MYDEV_ON_ACTIVATE(kKernels) {
  auto& library =
      *new torch::Library(torch::Library::FRAGMENT, "mydev", std::nullopt, __FILE__, __LINE__);
  for (const bool is_lstm : {false, true}) {
    const std::string name = kLayerOps[is_lstm];
    const char* results = is_lstm ? " -> (Tensor, Tensor, Tensor)" : " -> (Tensor, Tensor)";
    library.def(torch::schema((name + kLayerArguments + results).c_str()),
                torch::CppFunction::makeFromBoxedFunction<layer_by_cells>());
    register_native(
        name, [](Arguments all) { return layer_forward(all); }, MYDEV_RECURRENT_FORWARD,
        {.backward = [](const Backward& call, Arguments all) { return layer_backward(call, all); },
         .node = node<FusedRecurrentLayer>});
  }
}

}  // namespace

Tensors plain_recurrent_layer(const at::Tensor& input, at::IntArrayRef batch_sizes,
                              const at::Tensor& h, at::TensorList weights, bool is_reversed,
                              bool is_relu) {
  const auto bias = [&](size_t i) { return i < weights.size() ? Maybe(weights[i]) : std::nullopt; };
  const auto cell = [&](const at::Tensor& projected, const Tensors& states) {
    const at::Tensor sum = at::linear(states[0], weights[1], bias(3)).add_(projected);
    return Tensors{is_relu ? sum.relu_() : sum.tanh_()};
  };
  Tensors steps = at::linear(input, weights[0], bias(2)).split_with_sizes(batch_sizes);
  return step_by_step(std::move(steps), {h}, is_reversed, cell);
}

Tensors recurrent_layer(const at::Tensor& input, at::IntArrayRef batch_sizes, at::TensorList states,
                        at::TensorList weights, bool is_reversed) {
  const auto optional = [](at::TensorList list, size_t i) {
    return i < list.size() ? c10::IValue(list[i]) : c10::IValue();
  };
  const auto has_gradient = [](at::TensorList list) {
    return at::GradMode::is_enabled() && std::ranges::any_of(list, &at::Tensor::requires_grad);
  };
  torch::jit::Stack stack;
  torch::jit::push(stack, input, states[0], optional(states, 1), weights[0], weights[1],
                   optional(weights, 2), optional(weights, 3), batch_sizes, is_reversed,
                   has_gradient(input) || has_gradient(states) || has_gradient(weights));
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(kLayerOps[states.size() == 2], "")
      .callBoxed(stack);
  return c10::fmap(stack, [](const c10::IValue& value) { return value.toTensor(); });
}

}  // namespace mydev
