#include "ops/fused_op.h"

namespace mydev {

FusedOp::Forward FusedOp::run_forward(const Tensors& inputs) const {
  NativeCall call(op(), inputs[0].scalar_type(), [&] { return arguments(inputs); });
  Forward results = forward(inputs);
  call.finish(results.output);
  return results;
}

Tensors FusedOp::run_backward(const at::Tensor& grad, const Tensors& inputs, const Tensors& saved,
                              const std::vector<bool>& wanted) const {
  NativeCall call(op(), inputs[0].scalar_type(), [&] { return arguments(inputs); }, grad);
  Tensors grads = backward(grad, inputs, saved, wanted);
  call.finish(grads);
  return grads;
}

}  // namespace mydev
