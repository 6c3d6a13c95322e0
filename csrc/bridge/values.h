// Tensors within the values of a boxed call.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace mydev {

// Calls visit(tensor) for each defined tensor in a value, also within lists, tuples and dicts.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) for_each_tensor(item, visit);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) for_each_tensor(entry.value(), visit);
  }
}

// Replaces each defined tensor with convert(tensor). A container may be the caller's, so it is
// copied.
template <class Convert>
void convert_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = convert(std::move(value).toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList converted(value.toList().elementType());
    converted.reserve(value.toListRef().size());
    for (c10::IValue item : value.toListRef()) {
      convert_tensors(item, convert);
      converted.push_back(std::move(item));
    }
    value = std::move(converted);
  } else if (value.isTuple()) {
    std::vector<c10::IValue> items = value.toTupleRef().elements().vec();
    for (c10::IValue& item : items) convert_tensors(item, convert);
    value = c10::ivalue::Tuple::create(std::move(items));
  } else if (value.isGenericDict()) {
    const c10::impl::GenericDict converted = value.toGenericDict().copy();
    for (const auto& entry : converted) {
      c10::IValue item = entry.value();
      convert_tensors(item, convert);
      entry.setValue(std::move(item));
    }
    value = converted;
  }
}

}  // namespace mydev
