#include "ops/norm.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

namespace mydev {
namespace {

// Halves are widened if the driver has no kernel for them.
at::ScalarType dtype_for(const char* kernel, const Norm& norm) {
  return Kernel(kernel, norm.input) ? norm.input.scalar_type() : norm.wide();
}

}  // namespace

at::ScalarType Norm::wide() const {
  return at::toOpMathType(input.scalar_type());
}

at::ScalarType Norm::parameter_dtype() const {
  return (weight.defined() ? weight : bias.defined() ? bias : input).scalar_type();
}

at::Tensor Norm::spread(const at::Tensor& vector, at::IntArrayRef shape) const {
  return vector.defined() ? vector.to(wide()).reshape(shape) : vector;
}

bool Norm::fits(const char* kernel) const {
  const auto is_parameter = [&](const at::Tensor& t) {
    return !t.defined() || (is_plain_operand(t, input) && t.scalar_type() == parameter_dtype() &&
                            t.numel() == c10::multiply_integers(of_parameters));
  };
  return is_plain_operand(input, input) && input.is_floating_point() &&
         Kernel(kernel, input.device(), dtype_for(kernel, *this)) &&
         at::detail::computeStride(input.sizes(), input.strides(), view) &&
         input.is_non_overlapping_and_dense() && is_parameter(weight) && is_parameter(bias) &&
         (parameter_dtype() == input.scalar_type() || parameter_dtype() == wide());
}

std::optional<Normalized> Norm::forward(double eps, at::Tensor* variance) const {
  if (!is_ordinary(eps)) return std::nullopt;
  const at::Tensor x = input.to(dtype_for(MYDEV_NORM_FORWARD, *this)), output = at::empty_like(x);
  const auto statistic = [&] {
    return at::empty({c10::multiply_integers(of_statistics)}, x.options().dtype(wide()));
  };
  const auto everywhere = [&](const at::Tensor& t) {
    return t.defined() ? spread(t, of_parameters).expand(view) : t;
  };
  const at::Tensor mean = statistic(), invstd = statistic();
  if (variance != nullptr) *variance = statistic();
  if (!Kernel(MYDEV_NORM_FORWARD, x)
           .launch({x.view(view), everywhere(weight), everywhere(bias)},
                   {output.view(view), mean.view(of_statistics), invstd.view(of_statistics),
                    variance != nullptr ? variance->view(of_statistics) : at::Tensor()},
                   {{.real = eps}})) {
    return std::nullopt;
  }
  return Normalized(output.to(input.dtype()), mean, invstd);
}

std::optional<Normalized> Norm::with_cpu_dtypes(std::optional<Normalized> normalized) const {
  if (!normalized) return std::nullopt;
  const auto& [output, mean, invstd] = *normalized;
  return Normalized(output, mean.to(parameter_dtype()), invstd.to(parameter_dtype()));
}

std::optional<Normalized> Norm::backward(const at::Tensor& grad, const at::Tensor& mean,
                                         const at::Tensor& invstd, std::array<bool, 3> wanted,
                                         bool is_fixed) const {
  const auto is_statistic = [&](const at::Tensor& t) {
    return t.defined() && is_plain_operand(t, input) && t.is_floating_point() &&
           t.numel() == c10::multiply_integers(of_statistics);
  };
  if (!grad.defined() || !are_plain_like(input, {grad}) || grad.sizes() != input.sizes() ||
      !is_statistic(mean) || !is_statistic(invstd)) {
    return std::nullopt;
  }
  const at::Tensor x = input.to(dtype_for(MYDEV_NORM_BACKWARD, *this)),
                   dy = grad.to(x.dtype()).reshape(view);
  const at::Tensor centre = spread(mean, of_statistics), scale = spread(invstd, of_statistics);
  const at::Tensor gamma = spread(weight, of_parameters);
  at::Tensor dx, dweight, dbias;
  if (wanted[0]) {
    dx = at::empty_like(x);
    if (is_fixed) {
      dx.view(view).copy_(dy.mul(gamma.defined() ? scale.mul(gamma) : scale));
    } else if (!Kernel(MYDEV_NORM_BACKWARD, x)
                    .launch({x.view(view), gamma.defined() ? gamma.expand(view) : gamma, dy, centre,
                             scale},
                            {dx.view(view)})) {
      return std::nullopt;
    }
    dx = dx.to(input.dtype());
  }
  const auto summed = [&](const at::Tensor& terms) {
    const at::Tensor sums =
        terms.sum_to_size(of_parameters)
            .to(parameter_dtype(), false, /*copy=*/terms.sizes() == at::IntArrayRef(of_parameters));
    const at::Tensor& like = weight.defined() ? weight : bias;
    return like.defined() ? sums.reshape(like.sizes()) : sums.flatten();
  };
  if (wanted[1]) dweight = summed(x.view(view).sub(centre).mul_(scale).mul_(dy));
  if (wanted[2]) dbias = summed(dy.to(wide()));
  return Normalized(dx, dweight, dbias);
}

}  // namespace mydev
