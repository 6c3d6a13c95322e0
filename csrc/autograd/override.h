// The kernel of a native composite op under AutogradPrivateUse1. docs/overrides.md is the guide.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace mydev {

using Tensors = std::vector<at::Tensor>;
using Arguments = c10::ArrayRef<c10::IValue>;  // All of the schema's, in its order.

// What an op's forward gives.
struct Forward {
  std::vector<c10::IValue> results;
  Tensors saved{};  // For backward, beside the inputs.
};

// What its backward gets, beside the arguments. The inputs are the arguments of type Tensor or
// Tensor?, where a missing one is undefined.
struct Backward {
  Tensors grads;  // One per result.
  Tensors saved;
  std::vector<bool> wanted;  // Whether each input needs its gradient.
};

// Whether these tensors, or the transform that is running, rule out a kernel and its node.
bool must_decompose(const Tensors& tensors);

struct Invocation;
// Runs the op within an autograd node. It returns nothing if the op declines.
using Node = Tensors (*)(const Invocation&);

// What this layer needs of the op. ops/native.cpp implements it.
class Override {
 public:
  Override(const c10::OperatorHandle& op, bool has_backward, Node node);
  virtual ~Override() = default;

  // The kernel. It replaces the arguments on the stack with the results.
  void run_with_autograd(torch::jit::Stack& stack) const;

  virtual bool is_allowed() const = 0;
  virtual std::optional<Forward> try_forward(Arguments arguments) const = 0;
  virtual std::optional<Tensors> try_backward(const Backward& call, Arguments arguments) const = 0;
  virtual void fall_back(torch::jit::Stack& stack) const = 0;
  virtual Tensors inputs_for_backward(const Tensors& inputs, bool has_hooks) const = 0;

  const c10::OperatorHandle op;
  std::vector<size_t> input_positions;

 private:
  bool has_backward_;
  Node node_;
};

}  // namespace mydev
