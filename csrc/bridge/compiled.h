// Kernels that torch.compile generates. They are C++ for the host, and read their tensors'
// pointers, so they cross the bridge as a CPU kernel does.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

namespace mydev {

struct CompiledOperand {
  at::Tensor tensor;
  bool writes;
};

// Gets a CPU tensor for each operand.
using CompiledCall = std::function<void(at::TensorList)>;

void launch_compiled(std::string_view name, std::span<const CompiledOperand> operands,
                     const CompiledCall& call);

}  // namespace mydev
