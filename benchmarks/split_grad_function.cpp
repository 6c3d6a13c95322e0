// split_grad_conv2d's autograd Function in C++, which toolkit.py times beside the Python one.

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The benchmark has one function for both gradients, and it lives as long as the process.
py::handle grad_fn;

at::Tensor transformed(const at::Tensor& grad) {
  const at::Tensor own = grad.clone();
  const py::gil_scoped_acquire gil;
  return grad_fn(own).cast<at::Tensor>();
}

struct SplitGrad : torch::autograd::Function<SplitGrad> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight) {
    context->save_for_backward({input, weight});
    return at::convolution(input, weight, {}, 1, 0, 1, false, 0, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto run = [&](const at::Tensor& dy, bool for_input, bool for_weight) {
      return at::convolution_backward(dy, saved[0], saved[1], {}, {1, 1}, {0, 0}, {1, 1}, false,
                                      {0, 0}, 1, {for_input, for_weight, false});
    };
    return {std::get<0>(run(transformed(grads[0]), true, false)),
            std::get<1>(run(transformed(grads[0]), false, true))};
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("conv2d", [](const at::Tensor& input, const at::Tensor& weight, py::handle function) {
    grad_fn = function;
    return SplitGrad::apply(input, weight);
  });
}
