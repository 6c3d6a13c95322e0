// Layer and group norm.

#include "ops/norm.h"

namespace mydev {
namespace {

using Shape = std::vector<int64_t>;

std::optional<Norm> over_last_dims(const at::Tensor& input, const Shape& shape,
                                   const at::Tensor& weight, const at::Tensor& bias) {
  const auto has_shape = [&](const at::Tensor& t) { return !t.defined() || t.sizes() == shape; };
  const int64_t outer = input.dim() - std::ssize(shape), length = c10::multiply_integers(shape);
  if (shape.empty() || outer < 0 || input.sizes().slice(outer) != shape || length == 0 ||
      !has_shape(weight) || !has_shape(bias)) {
    return std::nullopt;
  }
  const int64_t rows = input.numel() / length;
  return Norm{input, weight, bias, {rows, length}, {rows, 1}, {1, length}};
}

std::optional<Normalized> normalize_layer(const at::Tensor& input, const Shape& shape,
                                          const at::Tensor& weight, const at::Tensor& bias,
                                          double eps) {
  const at::Tensor dense = input.contiguous();
  const std::optional<Norm> norm = over_last_dims(dense, shape, weight, bias);
  auto results = norm && norm->fits(MYDEV_NORM_FORWARD) ? norm->with_cpu_dtypes(norm->forward(eps))
                                                        : std::nullopt;
  if (!results) return std::nullopt;
  at::DimVector kept(input.sizes());
  std::fill(kept.end() - shape.size(), kept.end(), 1);
  const auto& [output, mean, invstd] = *results;
  return Normalized(output, mean.view(kept), invstd.view(kept));
}

std::optional<Normalized> normalize_layer_backward(const at::Tensor& grad, const at::Tensor& input,
                                                   const Shape& shape, const at::Tensor& mean,
                                                   const at::Tensor& invstd,
                                                   const at::Tensor& weight, const at::Tensor& bias,
                                                   std::array<bool, 3> wanted) {
  const at::Tensor dense = input.contiguous();
  const std::optional<Norm> norm = over_last_dims(dense, shape, weight, bias);
  if (!norm || !norm->fits(MYDEV_NORM_BACKWARD) || (wanted[1] && !weight.defined()) ||
      (wanted[2] && !bias.defined()))
    return std::nullopt;
  return norm->backward(grad, mean, invstd, wanted);
}

std::optional<Norm> over_groups(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& bias, int64_t batch, int64_t channels,
                                int64_t area, int64_t groups) {
  if (input.dim() < 2 || input.size(0) != batch || input.size(1) != channels || groups < 1 ||
      channels % groups != 0 || input.numel() != batch * channels * area ||
      !input.is_contiguous(input.suggest_memory_format())) {
    return std::nullopt;
  }
  const int64_t each = channels / groups;
  return Norm{input,
              weight,
              bias,
              {batch, groups, each, area},
              {batch, groups, 1, 1},
              {1, groups, each, 1}};
}

std::optional<Normalized> normalize_groups(const at::Tensor& input, const at::Tensor& weight,
                                           const at::Tensor& bias, int64_t batch, int64_t channels,
                                           int64_t area, int64_t groups, double eps) {
  const std::optional<Norm> norm = over_groups(input, weight, bias, batch, channels, area, groups);
  auto results = norm && norm->fits(MYDEV_NORM_FORWARD) ? norm->with_cpu_dtypes(norm->forward(eps))
                                                        : std::nullopt;
  if (!results) return std::nullopt;
  const auto& [output, mean, invstd] = *results;
  return Normalized(output, mean.view({batch, groups}), invstd.view({batch, groups}));
}

std::optional<Normalized> normalize_groups_backward(const at::Tensor& grad, const at::Tensor& input,
                                                    const at::Tensor& mean,
                                                    const at::Tensor& invstd,
                                                    const at::Tensor& weight, int64_t batch,
                                                    int64_t channels, int64_t area, int64_t groups,
                                                    std::array<bool, 3> wanted) {
  const at::Tensor no_bias;
  const std::optional<Norm> norm =
      over_groups(input, weight, no_bias, batch, channels, area, groups);
  return norm && norm->fits(MYDEV_NORM_BACKWARD) ? norm->backward(grad, mean, invstd, wanted)
                                                 : std::nullopt;
}

MYDEV_NATIVE("native_layer_norm", normalize_layer, MYDEV_NORM_FORWARD);
MYDEV_NATIVE("native_layer_norm_backward", normalize_layer_backward, MYDEV_NORM_BACKWARD);
MYDEV_NATIVE("native_group_norm", normalize_groups, MYDEV_NORM_FORWARD);
MYDEV_NATIVE("native_group_norm_backward", normalize_groups_backward, MYDEV_NORM_BACKWARD);

}  // namespace
}  // namespace mydev
