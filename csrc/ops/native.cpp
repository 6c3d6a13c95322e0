#include "ops/native.h"

#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "bridge/fallback.h"
#include "ops/comparison.h"

namespace mydev {
namespace {

using c10::DispatchKey;

auto& native_names = *new std::vector<std::string>;

// Those that are not registered yet.
auto& package_kernels = *new std::map<std::string, std::pair<ForwardFunction, BackwardFunction>>;

// Autograd has no formula for such an op, and sees only the ops that it calls.
bool is_composite(const c10::OperatorHandle& op) {
  return !op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

// Also within a list. Undefined if there is none.
const at::Tensor& first_on_device(Arguments values) {
  for (const c10::IValue& value : values) {
    const at::Tensor& tensor = value.isTensorList() ? first_on_device(value.toListRef())
                               : value.isTensor()   ? value.toTensor()
                                                    : detail::unbox<at::Tensor>({});
    if (tensor.defined() && tensor.is_privateuseone()) return tensor;
  }
  return detail::unbox<at::Tensor>({});
}

class NativeOp final : public Override {
 public:
  NativeOp(const c10::OperatorHandle& op, ForwardFunction forward, NativeOptions options)
      : Override(op, bool(options.backward), options.node),
        signature_(op),
        forward_(std::move(forward)),
        options_(std::move(options)),
        is_bridged_(!options_.otherwise && !options_.is_made_of_other_ops && !is_composite(op)),
        is_allowed_(!force_fallback_if_named(signature_.name)) {}

  // The kernel under PrivateUse1.
  void run(torch::jit::Stack& stack) const {
    std::optional<Forward> forward = is_allowed_ ? try_forward(arguments_on(stack)) : std::nullopt;
    forward ? replace_arguments(*std::move(forward), stack) : fall_back(stack);
  }

  bool is_allowed() const override { return is_allowed_; }

  std::optional<Forward> try_forward(Arguments arguments) const override {
    const Comparison compare = start_comparison(signature_.name, arguments, {});
    std::optional<Forward> forward = as_one_call(arguments, [&] { return forward_(arguments); });
    if (forward && compare) compare(one_or_all(forward->results));
    return forward;
  }

  std::optional<Tensors> try_backward(const Backward& call, Arguments arguments) const override {
    const Comparison compare = start_comparison(signature_.name, arguments, one_or_all(call.grads));
    auto grads = as_one_call(arguments, [&] { return options_.backward(call, arguments); });
    if (grads && compare) compare(*grads);
    return grads;
  }

  void fall_back(torch::jit::Stack& stack) const override {
    if (is_bridged_) return run_bridged(op, signature_, stack);
    if (options_.otherwise)
      return replace_arguments(*options_.otherwise(arguments_on(stack)), stack);
    op.callBoxedForDispatchKey(options_.is_made_of_other_ops
                                   ? DispatchKey::CompositeExplicitAutograd
                                   : DispatchKey::CompositeImplicitAutograd,
                               stack);
  }

  Tensors inputs_for_backward(const Tensors& inputs, bool has_hooks) const override {
    return options_.inputs_for_backward ? options_.inputs_for_backward(inputs, has_hooks) : inputs;
  }

 private:
  Arguments arguments_on(const torch::jit::Stack& stack) const {
    return torch::jit::last(stack, signature_.arguments.size());
  }

  void replace_arguments(Forward forward, torch::jit::Stack& stack) const {
    torch::jit::drop(stack, signature_.arguments.size());
    std::ranges::move(forward.results, std::back_inserter(stack));
  }

  // Runs the body on the op's device, and has the tools count its launches as this op's.
  template <class Body>
  std::invoke_result_t<Body> as_one_call(Arguments arguments, const Body& body) const {
    const at::Tensor& like = first_on_device(arguments);
    // For a mix of devices, the bridge's error comes first. Other fallbacks have their own rules.
    const c10::DeviceIndex device = is_bridged_      ? signature_.device_of(arguments)
                                    : like.defined() ? like.device().index()
                                                     : current_device();
    const c10::DeviceGuard guard({kDeviceType, device});
    const OpCall call(signature_.name,
                      like.defined() ? like.scalar_type() : at::ScalarType::Undefined);
    // The ops that it calls are part of its kernel.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
    return body();
  }

  const Signature signature_;
  const ForwardFunction forward_;
  const NativeOptions options_;
  const bool is_bridged_, is_allowed_;
};

struct NativeKernel final : c10::OperatorKernel {
  NativeKernel(const NativeOp& op, bool has_autograd) : op(op), has_autograd(has_autograd) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    has_autograd ? op.run_with_autograd(*stack) : op.run(*stack);
  }

  const NativeOp& op;
  const bool has_autograd;
};

// The override sees only tensors that are arguments or results of their own, and no write.
bool can_override(const c10::FunctionSchema& schema) {
  const auto is_tensor = [](const c10::Argument& x) {
    return x.type()->kind() == c10::TypeKind::TensorType;
  };
  const auto is_list = [](const c10::Argument& x) {
    return x.type()->str().starts_with("Tensor") && x.type()->str().ends_with("]");
  };
  return !schema.hasAnyAliasInfo() && std::ranges::all_of(schema.returns(), is_tensor) &&
         std::ranges::none_of(schema.arguments(), is_list);
}

}  // namespace

void register_native(const std::string& op, ForwardFunction forward, const char* needs,
                     NativeOptions options) {
  if (needs != nullptr && !driver_has_kernel(needs)) return;
  const std::string name = op.find("::") == std::string::npos ? "aten::" + op : op;
  const size_t dot = std::min(name.find('.'), name.size());
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), name.substr(std::min(dot + 1, name.size())).c_str());
  const bool composite = is_composite(handle);
  if (package_kernels.contains(name)) {
    if (composite) return;
    forward = [first = package_kernels.extract(name).mapped().first,
               ours = std::move(forward)](Arguments all) {
      std::optional<Forward> results = first(all);
      return results ? results : ours(all);
    };
  }
  TORCH_CHECK(composite || !options.backward, op,
              " has torch's derivative formula, so it takes no ",
              "backward; make the ops of that formula native instead");
  TORCH_CHECK(!options.backward || can_override(handle.schema()), op,
              " has a view, a write, a list ",
              "of tensors or a result that is no tensor, so it takes no backward");

  const auto& native = *new NativeOp(handle, std::move(forward), std::move(options));
  native_names.push_back(name);
  const auto add = [&](DispatchKey key) {
    make_library(name.substr(0, name.find(':')).c_str(), key)
        .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<NativeKernel>(
                                native, key != DispatchKey::PrivateUse1)));
  };
  add(DispatchKey::PrivateUse1);
  if (composite) add(DispatchKey::AutogradPrivateUse1);
}

void add_package_kernel(const std::string& op, ForwardFunction forward, BackwardFunction backward) {
  package_kernels[op] = {std::move(forward), std::move(backward)};
}

MYDEV_ON_ACTIVATE(kPackage) {
  for (auto& [op, functions] : std::exchange(package_kernels, {})) {
    register_native(op, functions.first, nullptr, {.backward = functions.second});
  }
}

const std::vector<std::string>& native_ops() {
  return native_names;
}

}  // namespace mydev
