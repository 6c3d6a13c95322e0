#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "ops/norm.h"

namespace mydev {
namespace {

// `vectors` have a value per channel, or are undefined. Without any of them, the CPU's kernel keeps
// statistics in half precision.
bool can_normalize(const at::Tensor& input, at::TensorList vectors) {
  if (!is_plain_operand(input, input) || !input.is_floating_point() || input.dim() < 2 ||
      !input.is_contiguous() || input.numel() == input.size(1)) {
    return false;
  }
  const at::ScalarType wide = at::toOpMathType(input.scalar_type());
  const auto fits = [&](const at::Tensor& t) {
    return !t.defined() || (is_plain_operand(t, input) && t.scalar_type() == wide && t.dim() == 1 &&
                            t.size(0) == input.size(1) && t.is_contiguous());
  };
  return std::ranges::all_of(vectors, fits) &&
         (wide == input.scalar_type() || std::ranges::any_of(vectors, &at::Tensor::defined));
}

at::Tensor per_channel(const at::Tensor& input) {
  return at::empty({input.size(1)}, input.options().dtype(at::toOpMathType(input.scalar_type())));
}

std::optional<Normalized> in_one_kernel(const at::Tensor& input, const at::Tensor& weight,
                                        const at::Tensor& bias, const at::Tensor& running_mean,
                                        const at::Tensor& running_var, bool training,
                                        double momentum, double eps) {
  const Kernel kernel(MYDEV_BATCH_NORM_FORWARD, input);
  if (!kernel || !training || !can_normalize(input, {weight, bias, running_mean, running_var})) {
    return std::nullopt;
  }
  const at::Tensor output = new_result(input.sizes(), input);
  const auto planes = [](const at::Tensor& t) { return t.view({t.size(0), t.size(1), -1}); };
  const at::Tensor mean = per_channel(input), invstd = per_channel(input);
  if (!kernel.launch({planes(input), weight, bias, running_mean, running_var},
                     {planes(output), mean, invstd, running_mean, running_var},
                     {{.real = momentum}, {.real = eps}})) {
    return std::nullopt;
  }
  return Normalized(output, mean, invstd);
}

std::optional<Norm> over_channels(const char* kernel, const at::Tensor& input,
                                  const at::Tensor& weight, const at::Tensor& bias,
                                  at::TensorList running, bool training) {
  if (input.dim() < 2 || input.numel() == 0 || (training && input.numel() == input.size(1)))
    return std::nullopt;
  const int64_t batch = input.size(0), channels = input.size(1);
  const Norm norm{input,
                  weight,
                  bias,
                  {batch, channels, input.numel() / batch / channels},
                  {1, channels, 1},
                  {1, channels, 1}};
  const auto is_valid = [&](const at::Tensor& t) {
    return t.defined() ? is_plain_operand(t, input) && t.sizes() == at::IntArrayRef(channels) &&
                             t.scalar_type() == norm.parameter_dtype()
                       : training;
  };
  return norm.fits(kernel) && std::ranges::all_of(running, is_valid) ? std::optional(norm)
                                                                     : std::nullopt;
}

// In the layout that the CPU's kernel gives its results.
at::Tensor laid_out(const at::Tensor& input) {
  return input.contiguous(input.suggest_memory_format());
}

std::optional<Normalized> normalize_batch(const at::Tensor& given, const at::Tensor& weight,
                                          const at::Tensor& bias, const at::Tensor& running_mean,
                                          const at::Tensor& running_var, bool training,
                                          double momentum, double eps) {
  if (running_mean.defined() != running_var.defined()) return std::nullopt;
  if (auto results =
          in_one_kernel(given, weight, bias, running_mean, running_var, training, momentum, eps))
    return results;
  if (!Kernel(MYDEV_NORM_FORWARD, given.device(), at::toOpMathType(given.scalar_type())))
    return std::nullopt;
  const at::Tensor input = laid_out(given);
  const auto norm =
      over_channels(MYDEV_NORM_FORWARD, input, weight, bias, {running_mean, running_var}, training);
  if (!norm) return std::nullopt;

  if (!training) {
    const auto spread = [&](const at::Tensor& t) { return norm->spread(t, norm->of_parameters); };
    const at::Tensor output = at::empty_like(input, norm->wide()), planes = output.view(norm->view);
    at::Tensor scale = spread(running_var).add(eps).rsqrt_();
    if (weight.defined()) scale.mul_(spread(weight));
    planes.copy_(input.view(norm->view)).sub_(spread(running_mean)).mul_(scale);
    if (bias.defined()) planes.add_(spread(bias));
    return Normalized(output.to(input.dtype()), running_mean.new_empty({0}),
                      running_mean.new_empty({0}));
  }
  at::Tensor variance;
  const std::optional<Normalized> results = norm->forward(eps, &variance);
  if (results && running_mean.defined()) {
    const double count = input.numel() / input.size(1);
    running_mean.copy_(std::get<1>(*results).mul(momentum).add_(running_mean, 1 - momentum));
    running_var.copy_(
        variance.mul_(momentum * count / (count - 1)).add_(running_var, 1 - momentum));
  }
  return norm->with_cpu_dtypes(results);
}

std::optional<Normalized> normalize_batch_backward(
    const at::Tensor& grad, const at::Tensor& given, const at::Tensor& weight,
    const at::Tensor& running_mean, const at::Tensor& running_var, const at::Tensor& mean,
    const at::Tensor& invstd, bool training, double eps, std::array<bool, 3> wanted) {
  const at::Tensor input = laid_out(given), no_bias;
  const auto norm = over_channels(MYDEV_NORM_BACKWARD, input, weight, no_bias,
                                  {running_mean, running_var}, training);
  if (!norm) return std::nullopt;
  if (training) return norm->backward(grad, mean, invstd, wanted);
  return norm->backward(grad, running_mean, running_var.to(norm->wide()).add(eps).rsqrt_(), wanted,
                        /*is_fixed=*/true);
}

MYDEV_NATIVE("native_batch_norm", normalize_batch,
             any_kernel_of({MYDEV_BATCH_NORM_FORWARD, MYDEV_NORM_FORWARD}));
MYDEV_NATIVE("native_batch_norm_backward", normalize_batch_backward, MYDEV_NORM_BACKWARD);

}  // namespace
}  // namespace mydev
