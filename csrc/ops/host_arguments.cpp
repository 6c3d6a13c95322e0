// Composite ops that read an argument's pointer on the host, and never check its device. A device
// tensor there would end the process, so they refuse it. tests/ops/test_every_op.py looks for more.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "core/activation.h"

namespace mydev {
namespace {

struct Rule {
  const char* op;
  const char* overload;
  const char* argument;  // Null for all of them.
};

constexpr Rule kRules[] = {
    {"_pack_padded_sequence_backward", "", "batch_sizes"},
    {"_pad_packed_sequence", "", "batch_sizes"},
    {"_reshape_from_tensor", "", "shape"},
    // Their packed weights are pointers to objects on the host.
    {"_wrapped_linear_prepack", "", nullptr},
    {"_wrapped_quantized_linear_prepacked", "", nullptr},
    {"fbgemm_linear_fp16_weight", "", nullptr},
    {"fbgemm_linear_fp16_weight", "out", nullptr},
    {"fbgemm_linear_fp16_weight_fp32_activation", "", nullptr},
    {"fbgemm_linear_fp16_weight_fp32_activation", "out", nullptr},
    {"fbgemm_linear_int8_weight", "", nullptr},
    {"fbgemm_linear_int8_weight_fp32_activation", "", nullptr},
    {"fbgemm_linear_quantize_weight", "", nullptr},
    {"fbgemm_pack_gemm_matrix_fp16", "", nullptr},
    {"fbgemm_pack_quantized_matrix", "", nullptr},
    {"fbgemm_pack_quantized_matrix", "KN", nullptr},
    {"quantized_gru_cell", "", nullptr},
    {"quantized_lstm_cell", "", nullptr},
    {"quantized_rnn_relu_cell", "", nullptr},
    {"quantized_rnn_tanh_cell", "", nullptr},
};

class Checked final : public c10::OperatorKernel {
 public:
  explicit Checked(const char* argument) : argument_(argument) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    TORCH_CHECK_NOT_IMPLEMENTED(argument_ != nullptr, schema.name(),
                                " is for the CPU alone, but was given a ", backend_name(),
                                " tensor");
    const at::Tensor& tensor = torch::jit::peek(*stack, *schema.argumentIndexWithName(argument_),
                                                schema.arguments().size())
                                   .toTensor();
    TORCH_CHECK(tensor.is_cpu(), schema.name(), ": ", argument_,
                " should be on the CPU, but is on ", tensor.device());
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }

 private:
  const char* argument_;
};

MYDEV_ON_ACTIVATE(kKernels) {
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {PrivateUse1, AutogradPrivateUse1}) {
    torch::Library& library = make_library("aten", key);
    for (const auto& [op, overload, argument] : kRules) {
      const c10::OperatorName name(std::string("aten::") + op, overload);
      if (!c10::Dispatcher::singleton().findSchema(name)) continue;  // Most are deprecated.
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Checked>(argument)));
    }
  }
}

}  // namespace
}  // namespace mydev
