// What layer, group and batch norm share: MYDEV_NORM_FORWARD and its backward.
#pragma once

#include "ops/native.h"

namespace mydev {

// A result with its two statistics, or the three gradients.
using Normalized = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// One call, with the input viewed in the shape `view`.
struct Norm {
  // Whether it is valid, and the driver has the kernel.
  bool fits(const char* kernel) const;

  // The output is like the input. The statistics are flat, in float32 or wider.
  std::optional<Normalized> forward(double eps, at::Tensor* variance = nullptr) const;
  // The gradients are like the input and the weight. With `is_fixed`, the statistics are constants.
  std::optional<Normalized> backward(const at::Tensor& grad, const at::Tensor& mean,
                                     const at::Tensor& invstd, std::array<bool, 3> wanted,
                                     bool is_fixed = false) const;
  // The statistics in the dtype that the CPU's kernel gives them.
  std::optional<Normalized> with_cpu_dtypes(std::optional<Normalized> normalized) const;

  at::ScalarType wide() const;
  // The parameters', or else the input's.
  at::ScalarType parameter_dtype() const;
  // In float32 or wider, and viewed in one of the shapes below.
  at::Tensor spread(const at::Tensor& vector, at::IntArrayRef shape) const;

  const at::Tensor &input, &weight, &bias;
  at::DimVector view;
  // These have the view's sizes, or 1.
  at::DimVector of_statistics, of_parameters;
};

}  // namespace mydev
