#include <ATen/native/ConvUtils.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/empty.h>

#include "bridge/bridge.h"
#include "bridge/host_call.h"
#include "ops/native.h"

namespace mydev {
namespace {

using PerSide = std::vector<int64_t>;  // One number for all spatial dimensions, or one for each.

bool is_traced() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// The arguments that forward and backward share.
struct ConvolutionCall {
  // Of the result, if this is a valid call that kernels can take.
  std::optional<at::DimVector> output_shape() const {
    const int64_t sides = input.dim() - 2;
    const auto fits = [&](const PerSide& option, int64_t least) {
      return (option.size() == 1 || std::ssize(option) == sides) &&
             std::ranges::all_of(option, [=](int64_t x) { return x >= least && x < 1 << 24; });
    };
    if (!input.is_floating_point() || !are_plain_like(input, {input, weight}) || sides < 1 ||
        sides > 3 || weight.dim() != input.dim() || !fits(stride, 1) || !fits(padding, 0) ||
        !fits(dilation, 1) || !fits(output_padding, 0) || groups < 1 ||
        weight.size(0) % groups != 0 ||
        input.size(1) != (transposed ? weight.size(0) : weight.size(1) * groups)) {
      return std::nullopt;
    }
    at::DimVector shape{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
    for (int64_t side = 0; side < sides; ++side) {
      const int64_t step = at(stride, side), extra = at(output_padding, side);
      const int64_t size = input.size(2 + side);
      const int64_t lost = at(dilation, side) * (weight.size(2 + side) - 1) - 2 * at(padding, side);
      shape.push_back(transposed ? (size - 1) * step + lost + extra + 1
                                 : (size - lost - 1) / step + 1);
      if (transposed ? shape.back() < 1 || extra >= step : size <= lost) return std::nullopt;
    }
    return shape;
  }

  // With the CPU's strides, which fake tensors predict. It takes one dimension for two.
  at::Tensor result_of_shape(at::DimVector shape) const {
    const bool is_line = input.dim() == 3;
    const auto is_usual = [](const at::Tensor& t) {
      return t.suggest_memory_format() == at::MemoryFormat::Contiguous;
    };
    if (is_line ? weight.stride(1) > weight.stride(2) : is_usual(input) && is_usual(weight)) {
      return new_result(shape, input);
    }
    const c10::Storage none(c10::Storage::use_byte_size_t(), 0, c10::DataPtr());
    const at::Tensor x = same_view_on(none, input), w = same_view_on(none, weight);
    if (is_line) {
      x.unsafeGetTensorImpl()->set_sizes_contiguous({x.size(0), x.size(1), 1, x.size(2)});
      w.unsafeGetTensorImpl()->set_sizes_and_strides(
          at::IntArrayRef{w.size(0), w.size(1), 1, w.size(2)},
          {w.stride(0), w.stride(1), w.size(2) * w.stride(2), w.stride(2)});
      shape.insert(shape.begin() + 2, 1);
    }
    const auto symbolic = c10::fromIntArrayRefUnchecked;
    const auto backend = at::native::select_conv_backend(
        x, w, std::nullopt, symbolic(stride), symbolic(padding), symbolic(dilation), transposed,
        symbolic(output_padding), groups, std::nullopt);
    const at::Tensor result = at::empty(
        shape, input.options(), at::native::_determine_backend_memory_format(x, w, backend));
    return is_line ? result.squeeze(2) : result;
  }

  Maybe run(const char* name, at::TensorList inputs, at::IntArrayRef shape) const {
    c10::SmallVector<MydevScalar, 10> scalars{{.integer = groups}};
    for (int64_t side = 0; side < input.dim() - 2; ++side) {
      for (const PerSide* option : {&stride, &padding, &dilation}) {
        scalars.push_back({.integer = at(*option, side)});
      }
    }
    const Kernel kernel(name, input);
    if (!kernel) return std::nullopt;
    const at::Tensor result = result_of_shape(at::DimVector(shape));
    return kernel.launch(inputs, {result}, scalars) ? Maybe(result) : std::nullopt;
  }

  // A transposed convolution is a plain one's backward, and the other way round.
  const char* kernel(bool is_backward) const {
    return is_backward == transposed ? MYDEV_CONVOLUTION : MYDEV_CONVOLUTION_INPUT_GRADIENT;
  }

  static int64_t at(const PerSide& option, int64_t side) { return option[side % option.size()]; }

  const at::Tensor &input, &weight;
  const PerSide &stride, &padding, &dilation;
  bool transposed;
  const PerSide& output_padding;
  int64_t groups;
};

Maybe convolution(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                  const PerSide& stride, const PerSide& padding, const PerSide& dilation,
                  bool transposed, const PerSide& output_padding, int64_t groups) {
  const ConvolutionCall call{input,    weight,     stride,         padding,
                             dilation, transposed, output_padding, groups};
  const std::optional<at::DimVector> shape = call.output_shape();
  if (!shape || is_traced() || !are_plain_like(input, {bias}) ||
      (bias.defined() && bias.sizes() != at::IntArrayRef((*shape)[1]))) {
    return std::nullopt;
  }
  return call.run(call.kernel(false), {input, weight, bias}, *shape);
}

// torch.jit.trace does not record this op, but the _convolution that it calls. That call must have
// the device's tensors, and not the bridge's aliases, which the tracer would take for constants.
at::Tensor bridged_convolution(const at::Tensor& input, const at::Tensor& weight,
                               std::optional<at::Tensor> bias, const PerSide& stride,
                               const PerSide& padding, const PerSide& dilation, bool transposed,
                               const PerSide& output_padding, int64_t groups) {
  if (is_traced()) {
    return at::compositeexplicitautograd::convolution(input, weight, bias, stride, padding,
                                                      dilation, transposed, output_padding, groups);
  }
  return run_bridged<at::_ops::convolution>(input, weight, bias, stride, padding, dilation,
                                            transposed, output_padding, groups)[0]
      .toTensor();
}

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> convolution_backward(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
    std::optional<PerSide>, const PerSide& stride, const PerSide& padding, const PerSide& dilation,
    bool transposed, const PerSide& output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const ConvolutionCall call{input,    weight,     stride,         padding,
                             dilation, transposed, output_padding, groups};
  const std::optional<at::DimVector> shape = call.output_shape();
  if (!shape || !grad.defined() || !are_plain_like(input, {grad}) ||
      grad.sizes() != at::IntArrayRef(*shape)) {
    return std::nullopt;
  }
  Maybe grad_input = at::Tensor(), grad_weight = at::Tensor();
  if (wanted[0]) grad_input = call.run(call.kernel(true), {grad, weight, {}}, input.sizes());
  if (grad_input && wanted[1]) {
    grad_weight = call.run(MYDEV_CONVOLUTION_WEIGHT_GRADIENT,
                           {transposed ? grad : input, transposed ? input : grad}, weight.sizes());
  }
  if (!grad_input || !grad_weight) return std::nullopt;
  constexpr int64_t kOthers[] = {0, 2, 3, 4};
  return std::tuple(*grad_input, *grad_weight,
                    wanted[2] ? grad.sum(at::IntArrayRef(kOthers, grad.dim() - 1)) : at::Tensor());
}

MYDEV_NATIVE("convolution", convolution, nullptr, .otherwise = bridged_convolution);
MYDEV_NATIVE("convolution_backward", convolution_backward, MYDEV_CONVOLUTION_WEIGHT_GRADIENT);

}  // namespace
}  // namespace mydev
