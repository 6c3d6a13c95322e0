#include "tools/dry_run/shapes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ops/count_nonzero.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include "bridge/values.h"
#include "tools/dry_run/made_up.h"

namespace mydev::dry_run {
namespace {

constexpr size_t kMostRemembered = 20'000;

at::Tensor meta_tensor(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::detail::empty_meta(sizes, dtype);
}

c10::IValue on_meta(c10::IValue value) {
  if (value.isGenerator()) return {};
  if (value.isDevice()) return c10::Device(at::kMeta);
  convert_tensors(value, [](const at::Tensor& tensor) -> at::Tensor {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  });
  return value;
}

// How many elements a mask selects. One that is absent selects the most that it could.
int64_t selected_by(const at::Tensor& mask) {
  if (values_of(mask).kind == Values::kAbsent) return mask.numel();
  return at::count_nonzero(bytes_on_host(mask)).item<int64_t>();
}

// Meta kernels can't count a mask, so they get the indices that it stands for.
c10::IValue indices_on_meta(const c10::IValue& indices) {
  c10::List<std::optional<at::Tensor>> converted;
  for (const c10::IValue& index : indices.toListRef()) {
    if (!index.isTensor() || !index.toTensor().defined()) {
      converted.push_back(std::nullopt);
    } else if (const at::Tensor& mask = index.toTensor(); is_mask(mask)) {
      const at::Tensor places = meta_tensor({selected_by(mask)}, at::kLong);
      for (int64_t dim = 0; dim < mask.dim(); ++dim) converted.push_back(places);
    } else {
      converted.push_back(on_meta(index).toTensor());
    }
  }
  return converted;
}

void add_to_key(const c10::IValue& value, std::string& key) {
  const auto add = [&](auto number) {
    key.append(reinterpret_cast<char*>(&number), sizeof number);
  };
  key += '|';
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    add(tensor.scalar_type()), add(tensor.dim()), add(tensor.is_cpu());
    std::ranges::for_each(tensor.sizes(), add);
    std::ranges::for_each(tensor.strides(), add);
  } else if (value.isList()) {
    add(value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) add_to_key(item, key);
  } else if (value.isInt()) {
    key += 'i', add(value.toInt());
  } else if (value.isDouble()) {
    key += 'd', add(value.toDouble());
  } else if (!value.isTensor() && !value.isNone()) {
    key += c10::str(value);
  }
}

// Most Meta kernels are Python, and a model makes the same few calls over and over.
std::shared_ptr<const Outcome> call_meta(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  // Never destroyed, since a thread may end without the GIL that its tensors need.
  thread_local auto& known = *new std::unordered_map<std::string, std::shared_ptr<const Outcome>>;
  std::string key = c10::toString(op.operator_name());
  key += static_cast<char>(c10::get_default_dtype_as_scalartype());
  for (const c10::IValue& value : stack) add_to_key(value, key);
  if (const auto found = known.find(key); found != known.end()) return found->second;

  Outcome outcome{stack, stack};
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &outcome.results);
  if (known.size() == kMostRemembered) known.clear();
  return known[key] = std::make_shared<Outcome>(std::move(outcome));
}

}  // namespace

std::shared_ptr<const Outcome> outcome_by_meta(const c10::OperatorHandle& op,
                                               c10::ArrayRef<c10::IValue> arguments) {
  torch::jit::Stack stack = c10::fmap(arguments, on_meta);
  const auto with_result = [&](at::IntArrayRef sizes, at::ScalarType dtype) {
    return std::make_shared<Outcome>(Outcome{stack, {meta_tensor(sizes, dtype)}});
  };
  const auto& [name, overload] = op.operator_name();
  if (name == "aten::index") {
    stack[1] = indices_on_meta(arguments[1]);
  } else if (name == "aten::nonzero" && overload.empty()) {
    const at::Tensor& self = arguments[0].toTensor();
    return with_result({selected_by(self), self.dim()}, at::kLong);
  } else if (name == "aten::masked_select" && overload.empty()) {
    const at::Tensor &self = arguments[0].toTensor(), &mask = arguments[1].toTensor();
    const int64_t whole = c10::multiply_integers(at::infer_size(self.sizes(), mask.sizes()));
    return with_result({whole == 0 ? 0 : whole / mask.numel() * selected_by(mask)},
                       self.scalar_type());
  } else if (name.starts_with("aten::_to_sparse")) {
    // Its Meta kernel gives a dense tensor.
    return std::make_shared<Outcome>(
        Outcome{stack, {at::empty({0}, at::device(at::kMeta).layout(at::kSparse))}});
  } else if (op.schema().returns().empty()) {
    // Such kernels only fill tensors that exist, and many have no Meta kernel.
    return std::make_shared<Outcome>(Outcome{stack, {}});
  }
  return call_meta(op, std::move(stack));
}

struct PlainDispatch::Guards {
  c10::InferenceMode normal_tensors{false};
  c10::AutoGradMode no_grad{false};
  c10::impl::ForceDispatchKeyGuard no_modes{c10::default_included_set, c10::default_excluded_set};
  at::impl::TorchFunctionDisabledState functions =
      at::impl::PythonTorchFunctionTLS::get_disabled_state();
};

PlainDispatch::PlainDispatch() : guards_(std::make_unique<Guards>()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

PlainDispatch::~PlainDispatch() {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(guards_->functions);
}

}  // namespace mydev::dry_run
