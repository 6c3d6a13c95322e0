// MYDEV_COMPARE, around a native op or a decomposition.
#pragma once

#include <ATen/core/ivalue.h>

#include "core/callbacks.h"
#include "core/launch.h"

namespace mydev {

// Null if the call is not compared. What a native kernel calls is part of it.
inline Comparison start_comparison(const std::string& op, c10::ArrayRef<c10::IValue> arguments,
                                   const c10::IValue& grad) {
  if (callbacks::start_comparison == nullptr || OpCall::current() != nullptr) return nullptr;
  return callbacks::start_comparison(op, arguments, grad);
}

// The one value itself, or else a list.
template <class T>
c10::IValue one_or_all(const std::vector<T>& values) {
  if (values.size() == 1) return values[0];
  c10::impl::GenericList list(c10::AnyType::get());
  for (const T& value : values) list.push_back(value);
  return list;
}

}  // namespace mydev
