// What the three kernels of a convolution share.
#pragma once

#include "drivers/host/kernels/product.h"

namespace host::MYDEV_ISA {

struct Convolution {
  struct Side {
    int64_t input, taps, output, stride, padding, dilation;
  };

  // Each operand is the tensor or its gradient, whichever the kernel has.
  Convolution(const Operand& input, const Operand& weight, const Operand& output, int64_t groups)
      : input(input), weight(weight), output(output), groups(groups) {}

  Convolution(const Operand& input, const Operand& weight, const Operand& output,
              const std::vector<MydevScalar>& scalars)
      : Convolution(input, weight, output, scalars[0].integer) {
    for (size_t dim = 2; dim < input.sizes.size(); ++dim) {
      const MydevScalar* own = &scalars[1 + 3 * (dim - 2)];
      sides.push_back({input.sizes[dim], weight.sizes[dim], output.sizes[dim], own[0].integer,
                       own[1].integer, own[2].integer});
    }
  }

  const Operand &input, &weight, &output;
  const int64_t groups;
  std::vector<Side> sides;
  bool is_flipped = false;  // Whether the last tap meets the first input.
};

// With one channel per group there is no product to speak of, so these are kernels of their own.
template <class Sizes>
bool is_depthwise(const Sizes& weight, int64_t groups) {
  return groups > 1 && weight[0] == groups && weight[1] == 1;
}
void depthwise_forward(const Convolution& c, const Operand& bias);
void depthwise_input_gradient(const Convolution& c, const Operand& bias);
void depthwise_weight_gradient(const Convolution& c);

// For a 3 x 3 filter with a stride of 1. Each returns false if the direct product is still to be
// done: where that is faster, a tap is masked, or a result is not finite.
bool winograd_forward(const Convolution& c, const Operand& bias);
bool winograd_input_gradient(const Convolution& c, const Operand& bias);
bool winograd_weight_gradient(const Convolution& c);

}  // namespace host::MYDEV_ISA
