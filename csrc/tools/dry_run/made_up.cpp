#include "tools/dry_run/made_up.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include <set>

#include "bridge/values.h"
#include "memory/allocator.h"
#include "tools/dry_run/host.h"

namespace mydev::dry_run {
namespace {

const std::set<std::string_view> kChoosers = {
    "aten::argmax", "aten::argmin", "aten::kthvalue",    "aten::max",  "aten::median",
    "aten::min",    "aten::mode",   "aten::multinomial", "aten::sort", "aten::topk"};

int64_t number_for(at::ScalarType dtype, Values values) {
  return is_fractional(dtype) ? 1 : values.integer;
}

}  // namespace

at::Tensor bytes_on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  if (tensor.numel() == 0) return at::full(tensor.sizes(), 0, at::dtype(tensor.dtype()));
  char* start = locate(tensor.storage().data_ptr(), tensor.storage().nbytes()).on_host();
  return at::from_blob(start + tensor.storage_offset() * tensor.itemsize(), tensor.sizes(),
                       tensor.strides(), at::dtype(tensor.dtype()));
}

at::Tensor stand_in_for(const at::Tensor& tensor) {
  const Values values = values_of(tensor);
  if (values.kind != Values::kAbsent) return bytes_on_host(tensor);
  return at::full({}, number_for(tensor.scalar_type(), values), at::dtype(tensor.dtype()))
      .expand(tensor.sizes());
}

void make_up_bytes(const Region& host, at::ScalarType dtype, Values values) {
  if (dtype == at::ScalarType::Undefined) dtype = at::kByte;
  const int64_t count = host.size / c10::elementSize(dtype);
  at::from_blob(const_cast<void*>(host.address), {count}, at::dtype(dtype))
      .fill_(number_for(dtype, values));
}

torch::jit::Stack on_one_element(const c10::OperatorHandle& op,
                                 c10::ArrayRef<c10::IValue> arguments) {
  const HostLimit limit(kLargestReal);
  torch::jit::Stack stack = arguments.vec();
  for (c10::IValue& value : stack) {
    if (value.isGenerator()) value = c10::IValue();
    convert_tensors(value, [](const at::Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      const at::DimVector ones(tensor.dim(), 1);
      const at::Tensor whole = stand_in_for(tensor);
      return (tensor.numel() == 0 ? whole : whole.as_strided(ones, ones)).clone();
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

int64_t guess_integer(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!op.schema().name().starts_with("aten::") || op.hasTag(at::Tag::nondeterministic_seeded))
    return 0;
  // Of two unknown scores, the running one is the better, so that a beam search goes on.
  const auto is_absent = [](const c10::IValue& value) {
    return value.isTensor() && values_of(value.toTensor()).kind == Values::kAbsent;
  };
  if (op.schema().name() == "aten::gt" && is_absent(arguments[0]) && is_absent(arguments[1]))
    return 1;
  try {
    for (const c10::IValue& result : on_one_element(op, arguments)) {
      if (result.isTensor() && result.toTensor().numel() != 0 &&
          !is_fractional(result.toTensor().scalar_type())) {
        return result.toTensor().flatten()[0].item<int64_t>();
      }
    }
  } catch (const c10::Error&) {
    // The op makes no sense for one element, as a pooling does not. 0 is a valid index.
  }
  return 0;
}

bool make_up_choices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                     const at::Tensor& indices) {
  if (!kChoosers.contains(op.schema().name()) || indices.scalar_type() != at::kLong ||
      !is_fractional(arguments[0].toTensor().scalar_type())) {
    return false;
  }
  const at::Tensor& self = arguments[0].toTensor();
  const std::optional<int> position = op.schema().argumentIndexWithName("dim");
  const bool is_flat = self.dim() == 0 || (position && arguments[*position].isNone());
  const int64_t dim = position && !is_flat ? arguments[*position].toInt() : -1;
  const int64_t choices = is_flat ? self.numel() : self.size(dim);
  at::Tensor rows = bytes_on_host(indices);
  if (!is_flat && rows.dim() == self.dim()) rows = rows.movedim(dim, -1);
  // From the middle, since the tokens that end a text are at either end of a vocabulary.
  const at::Tensor places = at::arange(choices / 2, choices / 2 + rows.numel(), at::kLong);
  rows.copy_(places.remainder_(std::max<int64_t>(choices, 1)).view(rows.sizes()));
  return true;
}

}  // namespace mydev::dry_run
