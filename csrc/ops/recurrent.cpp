// nn.LSTM, nn.GRU and nn.RNN, one whole layer at a time. Off CUDA, torch's own kernels take one
// step at a time, and they get every call that is unusual or wrong.

#include <ATen/autocast_mode.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "ops/native.h"
#include "ops/recurrent_layer.h"

namespace mydev {
namespace {

// A call of lstm, gru, rnn_tanh or rnn_relu, in their overloads for a dense input and for a packed
// one.
struct Network {
  Network(const c10::FunctionSchema& schema, Arguments all)
      : input(all[0].toTensor()),
        gates(schema.name() == "aten::lstm"  ? 4
              : schema.name() == "aten::gru" ? 3
                                             : 1),
        is_relu(schema.name() == "aten::rnn_relu"),
        is_packed(schema.overload_name() == "data") {
    if (is_packed) lengths = all[1].toTensor();
    all = all.slice(1 + is_packed);
    states = all[0].isTensor() ? Tensors{all[0].toTensor()} : all[0].toTensorVector();
    weights = all[1].toTensorVector();
    per_layer = all[2].toBool() ? 4 : 2, layers = all[3].toInt();
    dropout = all[5].toBool() ? all[4].toDouble() : 0;
    directions = all[6].toBool() ? 2 : 1;
    is_batch_first = !is_packed && all[7].toBool();
  }

  // Gives the tensors autocast's dtype, as it would give each cell's. Returns false for a call that
  // recurrent_layer() can't take.
  bool prepare() {
    static const bool has_kernel = driver_has_kernel(MYDEV_RECURRENT_FORWARD);
    if (gates > 1 && !has_kernel) return false;
    Tensors all = weights;
    all.insert(all.end(), states.begin(), states.end());
    all.push_back(input);
    if (must_decompose(all) || std::ssize(states) != 1 + (gates == 4) || !list_batch_sizes() ||
        !has_right_shapes()) {
      return false;
    }
    if (at::autocast::is_autocast_enabled(kDeviceType)) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
      all = at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDeviceType),
                                      at::TensorList(all), kDeviceType);
    }
    input = all.back();
    std::copy_n(all.begin(), weights.size(), weights.begin());
    std::copy_n(all.begin() + weights.size(), states.size(), states.begin());
    return (gates == 1 || Kernel(MYDEV_RECURRENT_FORWARD, input)) && are_plain_like(input, all);
  }

  Tensors run() const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    at::Tensor rows = (is_batch_first ? input.transpose(0, 1) : input).flatten(0, -2);
    std::vector<Tensors> last(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer != 0 && dropout != 0) rows = at::dropout(rows, dropout, true);
      Tensors outputs;
      for (int64_t i = layer * directions; i < (layer + 1) * directions; ++i) {
        const Tensors own = c10::fmap(states, [&](const at::Tensor& all) { return all[i]; });
        const Tensors results =
            gates == 1 ? plain_recurrent_layer(rows, batch_sizes, own[0], weights_of(i),
                                               i % directions, is_relu)
                       : recurrent_layer(rows, batch_sizes, own, weights_of(i), i % directions);
        outputs.push_back(results[0]);
        for (size_t s = 0; s < last.size(); ++s) last[s].push_back(results[1 + s]);
      }
      rows = directions == 1 ? outputs[0] : at::cat(outputs, 1);
    }
    if (!is_packed) rows = at::_unsafe_view(rows, {std::ssize(batch_sizes), batch_sizes[0], -1});
    Tensors results{is_batch_first ? rows.transpose(0, 1) : rows};
    for (const Tensors& state : last) results.push_back(at::stack(state));
    return results;
  }

  at::Tensor lengths;  // A packed input's batch sizes.

 private:
  at::TensorList weights_of(int64_t i) const {
    return at::TensorList(weights).slice(i * per_layer, per_layer);
  }

  // One step is one cell, so there is nothing to gain from fewer than two.
  bool list_batch_sizes() {
    if (input.is_nested() || input.dim() != 3 - is_packed || input.numel() == 0) return false;
    if (!is_packed) {
      batch_sizes.assign(input.size(is_batch_first), input.size(!is_batch_first));
    } else if (!must_decompose({lengths}) && lengths.dim() == 1 && lengths.is_contiguous() &&
               lengths.scalar_type() == at::kLong) {
      batch_sizes.assign(lengths.const_data_ptr<int64_t>(),
                         lengths.const_data_ptr<int64_t>() + lengths.numel());
    }
    return batch_sizes.size() > 1 && std::ranges::is_sorted(batch_sizes, std::greater()) &&
           batch_sizes.back() > 0 &&
           c10::sum_integers(batch_sizes) == input.numel() / input.size(-1);
  }

  // A projection has one more weight.
  bool has_right_shapes() const {
    if (layers < 1 || std::ssize(weights) != layers * directions * per_layer ||
        states[0].dim() != 3)
      return false;
    const int64_t hidden = states[0].size(2), width = gates * hidden;
    const auto has = [](const at::Tensor& x, at::IntArrayRef shape) { return x.sizes() == shape; };
    bool fits = std::ranges::all_of(states, [&](const at::Tensor& state) {
      return has(state, {layers * directions, batch_sizes[0], hidden});
    });
    for (int64_t i = 0; i < layers * directions; ++i) {
      const at::TensorList own = weights_of(i);
      fits &= has(own[0], {width, i < directions ? input.size(-1) : directions * hidden}) &&
              has(own[1], {width, hidden}) &&
              (per_layer == 2 || (has(own[2], width) && has(own[3], width)));
    }
    return fits;
  }

  at::Tensor input;
  Tensors states, weights;
  std::vector<int64_t> batch_sizes;
  int64_t gates, per_layer, layers, directions;
  double dropout;
  bool is_relu, is_packed, is_batch_first;
};

void run_network(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Network network(schema, torch::jit::last(*stack, schema.arguments().size()));
  // torch would read them on the host unchecked.
  TORCH_CHECK(!network.lengths.defined() || network.lengths.is_cpu(), schema.name(),
              ": batch_sizes should be on the CPU, but is on ", network.lengths.device());
  if (!network.prepare()) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  torch::jit::drop(*stack, schema.arguments().size());
  std::ranges::move(network.run(), std::back_inserter(*stack));
}

MYDEV_ON_ACTIVATE(kKernels) {
  for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    torch::Library& library = make_library("aten", key);
    for (const char* op : {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input",
                           "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"}) {
      library.impl(op, torch::CppFunction::makeFromBoxedFunction<run_network>());
    }
  }
}

}  // namespace
}  // namespace mydev
