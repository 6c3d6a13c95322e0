#include "tools/dry_run/call.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "bridge/values.h"
#include "core/device.h"
#include "tools/dry_run/host.h"
#include "tools/dry_run/ledger.h"
#include "tools/dry_run/made_up.h"
#include "tools/dry_run/shapes.h"

namespace mydev::dry_run {
namespace {

using Run = c10::function_ref<void()>;

// For an op that has to be computed to learn its results' shapes.
constexpr size_t kLargestComputed = 1 << 30;

// Their kernels make a result with every element, and shrink it to one, as CUDA's do.
const std::set<std::string_view> kShrinkers = {"aten::binary_cross_entropy", "aten::mse_loss",
                                               "aten::smooth_l1_loss", "aten::soft_margin_loss"};

// Their Meta kernels overlook a mix of dtypes, so the real ones get to refuse it.
const std::set<std::string_view> kOfOneDtype = {"aten::addmm", "aten::addmv",       "aten::baddbmm",
                                                "aten::bmm",   "aten::convolution", "aten::dot",
                                                "aten::mm"};

// The ops that a kernel calls are part of it.
thread_local bool is_in_a_call = false;

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

bool is_large(const at::Tensor& tensor) {
  return is_too_large(tensor.scalar_type(), tensor.nbytes());
}

bool is_all_of_a_large_storage(const at::Tensor& tensor) {
  return tensor.nbytes() > kLargestReal && tensor.nbytes() == tensor.storage().nbytes() &&
         tensor.is_non_overlapping_and_dense();
}

bool may_be_weights(const at::Tensor& tensor) {
  return is_fractional(tensor.scalar_type()) && is_all_of_a_large_storage(tensor);
}

bool any_result(const Outcome& outcome, c10::function_ref<bool(const at::Tensor&)> test) {
  return std::ranges::any_of(outcome.results, [&](const c10::IValue& result) {
    return std::ranges::any_of(tensors_in(result), test);
  });
}

class DryCall {
 public:
  DryCall(const c10::OperatorHandle& op, const Signature& signature, torch::jit::Stack& stack)
      : op_(op),
        signature_(signature),
        stack_(stack),
        arguments_(torch::jit::last(stack, signature.arguments.size()).vec()) {
    each_tensor([&](size_t i, const at::Tensor& tensor) {
      values_ |= values_of(tensor, overwrites(i));
      is_dense_ &= is_dense(tensor);
    });
  }

  bool on_device(Run run_for_real) {
    device_ = c10::Device(kDeviceType, signature_.device_of(arguments_));
    if (size_is_guessed()) note_guess(Guess::kSize, signature_.name);
    // A small call may have a large result, which only trying tells at no cost.
    const bool has_values = values_.kind != Values::kAbsent;
    if (is_dense_ && has_values && try_for_real(run_for_real, kLargestReal)) return false;
    const std::shared_ptr<const Outcome> outcome = is_dense_ ? find_outcome() : nullptr;
    if (!outcome || any_result(*outcome, std::not_fn(is_dense))) {
      return compute_on_what_is_there(run_for_real), false;
    }
    if (has_values && !any_result(*outcome, is_large) &&
        try_for_real(run_for_real, kLargestComputed))
      return false;
    return skip(*outcome), true;
  }

  void on_host(Run run_for_real) {
    if (!is_dense_) return run_for_real();
    if (size_is_guessed()) note_guess(Guess::kSize, signature_.name);
    if (values_.kind != Values::kAbsent) {
      if (is_zeroed_lazily()) return torch::jit::drop(stack_, arguments_.size() - 1);
      if (!is_too_much_for_the_host() && try_for_real(run_for_real, SIZE_MAX))
        return give_up_excess();
    }
    const std::shared_ptr<const Outcome> outcome = find_outcome();
    any_result(*outcome, std::not_fn(is_dense)) ? run_for_real() : skip(*outcome);
  }

 private:
  template <class Visit>
  void each_tensor(const Visit& visit) const {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      for_each_tensor(arguments_[i], [&](const at::Tensor& tensor) { visit(i, tensor); });
    }
  }

  bool overwrites(size_t i) const {
    const std::string& name = op_.schema().name();
    return op_.schema().arguments()[i].is_out() ||
           (i == 0 && (name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_"));
  }

  bool is_zeroed_lazily() const {
    const bool zeroes =
        signature_.name == "aten::zero_" || (signature_.name == "aten::fill_.Scalar" &&
                                             arguments_[1].toScalar().toComplexDouble() == 0.0);
    return zeroes && is_all_of_a_large_storage(arguments_[0].toTensor()) &&
           give_up_ram(arguments_[0].toTensor().storage());
  }

  // Random numbers are drawn for longer than they are kept, so that a seeded program's later ones
  // are its own.
  bool is_too_much_for_the_host() const {
    bool is = false;
    each_tensor([&](size_t i, const at::Tensor& tensor) {
      if (!signature_.arguments[i].writes || !may_be_weights(tensor)) return;
      is |= op_.hasTag(at::Tag::nondeterministic_seeded)
                ? !host_has_time_to_draw(tensor)
                : overwrites(i) && !host_has_room_for(tensor);
    });
    return is;
  }

  void give_up_excess() const {
    const bool is_new = !op_.schema().is_mutable() || op_.hasTag(at::Tag::nondeterministic_seeded);
    for (const c10::IValue& result :
         torch::jit::last(stack_, is_new ? signature_.result_count : 0)) {
      for_each_tensor(result, [](const at::Tensor& tensor) {
        if (is_dense(tensor) && may_be_weights(tensor) && !host_has_room_for(tensor) &&
            give_up_ram(tensor.storage())) {
          set_values(tensor, {Values::kAbsent});
        }
      });
    }
  }

  bool size_is_guessed() const {
    if (values_.kind == Values::kReal || !op_.hasTag(at::Tag::dynamic_output_shape)) return false;
    const std::string& name = op_.schema().name();
    if (name == "aten::repeat_interleave") return arguments_[1].isNone();
    const bool selects = name == "aten::index" || name == "aten::masked_select";
    const auto decides = [&](const at::Tensor& tensor) {
      return (!selects || is_mask(tensor)) && values_of(tensor).kind != Values::kReal;
    };
    return !name.starts_with("aten::_ctc_loss") &&
           std::ranges::any_of(tensors_in(arguments_[selects ? 1 : 0]), decides);
  }

  // False if the kernel needs more memory than that, or can't make sense of made-up values.
  bool try_for_real(Run run_for_real, size_t most_bytes) {
    const size_t below = stack_.size() - arguments_.size();
    const HostLimit limit(most_bytes);
    try {
      run_for_real();
    } catch (const std::exception&) {
      if (!limit.was_met && values_.kind == Values::kReal) throw;
      stack_.resize(below);
      stack_.insert(stack_.end(), arguments_.begin(), arguments_.end());
      return false;
    }
    pass_values_on();
    return true;
  }

  // Sparse and nested tensors have shapes that only their kernels know.
  void compute_on_what_is_there(Run run_for_real) {
    within_the_limit(run_for_real);
    values_.kind = std::min(values_.kind, Values::kMadeUp);
    pass_values_on();
  }

  void pass_values_on() const {
    each_tensor([&](size_t i, const at::Tensor& tensor) {
      if (signature_.arguments[i].writes) set_values(tensor, values_, overwrites(i));
    });
    if (values_.kind == Values::kReal) return;
    for (const c10::IValue& result : torch::jit::last(stack_, signature_.result_count)) {
      if (result.isScalar()) note_guess(Guess::kValue);
      for_each_tensor(result, [&](const at::Tensor& tensor) { set_values(tensor, values_); });
    }
  }

  bool has_mixed_dtypes() const {
    bool has = false;
    each_tensor([&](size_t, const at::Tensor& tensor) {
      has |= tensor.dtype() != arguments_[0].toTensor().dtype();
    });
    return has;
  }

  std::shared_ptr<const Outcome> find_outcome() const {
    const PlainDispatch plain;
    if (kOfOneDtype.contains(signature_.name) && has_mixed_dtypes())
      on_one_element(op_, arguments_);
    std::exception_ptr refusal;
    try {
      if (!op_.hasTag(at::Tag::data_dependent_output)) return outcome_by_meta(op_, arguments_);
    } catch (const std::exception&) {
      // Either the call is wrong, and the real kernel says so in its usual words, or there is no
      // Meta kernel that takes it.
      refusal = std::current_exception();
    }
    Outcome outcome{arguments_, {}};
    within_the_limit([&] { compute_on_stand_ins(outcome); }, refusal);
    return std::make_shared<Outcome>(std::move(outcome));
  }

  void compute_on_stand_ins(Outcome& outcome) const {
    const bool takes_any_strides = signature_.name.starts_with("aten::");
    for (size_t i = 0; i < arguments_.size(); ++i) {
      c10::IValue& value = outcome.arguments[i];
      if (value.isGenerator()) value = c10::IValue();
      if (value.isDevice()) value = c10::Device(at::kCPU);
      convert_tensors(value, [&](const at::Tensor& tensor) {
        const at::Tensor stand_in = stand_in_for(tensor);
        return takes_any_strides && !signature_.arguments[i].writes
                   ? stand_in
                   : stand_in.clone(at::MemoryFormat::Contiguous);
      });
    }
    outcome.results = outcome.arguments;
    const c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    signature_.host_kernel ? signature_.host_kernel(keys, outcome.results)
                           : op_.redispatchBoxed(keys, &outcome.results);
  }

  void within_the_limit(Run compute, std::exception_ptr refusal = nullptr) const {
    const HostLimit limit(kLargestComputed);
    try {
      compute();
    } catch (const std::exception&) {
      if (!limit.was_met) throw;
      if (refusal && op_.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta) &&
          !op_.hasTag(at::Tag::dynamic_output_shape) && signature_.name.starts_with("aten::")) {
        std::rethrow_exception(refusal);
      }
      TORCH_CHECK(false, backend_name(), ": a dry run has to compute ", signature_.name,
                  " to learn the shapes of its results, and this call needs over 1 GiB at once. "
                  "torch.library.register_fake() gives an op of your own its shapes.");
    }
  }

  void skip(const Outcome& outcome) {
    torch::jit::Stack results = outcome.results;
    std::vector<std::pair<at::Tensor, at::Tensor>> written;  // Each stand-in, and its tensor.
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!signature_.arguments[i].writes) continue;
      const std::vector<at::Tensor> stand_ins = tensors_in(outcome.arguments[i]);
      const std::vector<at::Tensor> tensors = tensors_in(arguments_[i]);
      for (size_t j = 0; j < tensors.size(); ++j) {
        follow_resize(tensors[j], stand_ins[j]);
        written.emplace_back(stand_ins[j], tensors[j]);
        // A step that counted as an overflow would be left out, and the optimizer's state with it.
        signature_.arguments[i].name == "found_inf" ? set_values(tensors[j], {Values::kMadeUp})
                                                    : give_values(tensors[j], stand_ins[j]);
      }
    }
    const c10::Argument* declared = op_.schema().returns().data();
    for (c10::IValue& result : results) {
      if (result.isScalar()) note_guess(Guess::kValue);
      if ((declared++)->name() == "info") integer_ = 0;  // A factorisation has succeeded.
      convert_tensors(result, [&](const at::Tensor& stand_in) {
        for (const auto& [other, tensor] : written) {
          if (other.is_same(stand_in)) return tensor;
        }
        const at::Tensor tensor = new_like(stand_in);
        give_values(tensor, stand_in);
        return tensor;
      });
    }
    torch::jit::drop(stack_, arguments_.size());
    std::ranges::move(results, std::back_inserter(stack_));
  }

  static void follow_resize(const at::Tensor& tensor, const at::Tensor& stand_in) {
    if (tensor.sizes() == stand_in.sizes()) return;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    tensor.resize_(stand_in.sizes());
    if (stand_in.is_non_overlapping_and_dense()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
    }
  }

  at::Tensor new_like(const at::Tensor& stand_in) const {
    const at::TensorOptions options = at::dtype(stand_in.dtype()).device(device_);
    const at::IntArrayRef sizes = stand_in.sizes();
    if (sizes.empty() && kShrinkers.contains(signature_.name) && !device_.is_cpu()) {
      const at::Tensor whole = at::empty(
          at::infer_size(arguments_[0].toTensor().sizes(), arguments_[1].toTensor().sizes()),
          options);
      whole.resize_({});
      return whole;
    }
    return stand_in.is_non_overlapping_and_dense()
               ? at::empty_strided(sizes, stand_in.strides(), options)
               : at::empty_strided(sizes, at::infer_dense_strides(sizes, stand_in.strides()),
                                   options);
  }

  // Integers get bytes, so that they can mix with real ones, and so does what the host can read.
  void give_values(const at::Tensor& tensor, const at::Tensor& stand_in) {
    if (tensor.numel() == 0) return;
    const bool is_fraction = is_fractional(tensor.scalar_type());
    const size_t size = tensor.storage().nbytes();
    if (is_fraction && !tensor.is_cpu()) return set_values(tensor, {Values::kAbsent});

    const PlainDispatch plain;
    const bool may_have_bytes =
        !is_too_large(tensor.scalar_type(), size) && values_of(tensor).kind != Values::kAbsent;
    if (may_have_bytes && !is_fraction && stand_in.is_cpu()) {
      bytes_on_host(tensor).copy_(stand_in);
    } else if (!may_have_bytes || !make_up_choices(op_, arguments_, tensor)) {
      if (!is_fraction && !integer_) integer_ = guess_integer(op_, arguments_);
      const Values absent{Values::kAbsent, is_fraction ? 1 : *integer_};
      if (size > kLargestReal || !may_have_bytes) return set_values(tensor, absent);
      bytes_on_host(tensor).fill_(absent.integer);
    }
    set_values(tensor, {Values::kMadeUp});
  }

  const c10::OperatorHandle& op_;
  const Signature& signature_;
  torch::jit::Stack& stack_;
  const torch::jit::Stack arguments_;
  c10::Device device_ = at::kCPU;
  Values values_;
  bool is_dense_ = true;
  std::optional<int64_t> integer_;
};

template <class Body>
bool as_one_call(const c10::OperatorHandle& op, const Signature& signature, Run run_for_real,
                 const Body& body) {
  if (is_in_a_call || signature.is_view || op.hasTag(at::Tag::inplace_view))
    return run_for_real(), false;
  is_in_a_call = true;
  const auto done = c10::make_scope_exit([] { is_in_a_call = false; });
  return body();
}

}  // namespace

bool run(const c10::OperatorHandle& op, const Signature& signature, torch::jit::Stack& stack,
         Run run_for_real) {
  return as_one_call(op, signature, run_for_real,
                     [&] { return DryCall(op, signature, stack).on_device(run_for_real); });
}

void run_on_host(const c10::OperatorHandle& op, const Signature& signature,
                 torch::jit::Stack& stack, Run run_for_real) {
  as_one_call(op, signature, run_for_real,
              [&] { return DryCall(op, signature, stack).on_host(run_for_real), false; });
}

}  // namespace mydev::dry_run
