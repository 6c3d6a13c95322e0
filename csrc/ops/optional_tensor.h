#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace mydev {

using OptionalTensor = std::optional<at::Tensor>;

// An absent argument may arrive as an undefined tensor too.
inline bool is_given(const OptionalTensor& tensor) {
  return tensor && tensor->defined();
}

}  // namespace mydev
