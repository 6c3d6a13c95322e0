// One direction of one LSTM or GRU layer, as an op of our own: torch has none that is not tied to
// cuDNN or oneDNN. It is a composite of torch's cells, which a driver's kernels may replace.
#pragma once

#include "autograd/override.h"

namespace mydev {

// The input's rows are each step's in turn, as in a packed sequence. `states` is h, and c for an
// LSTM. `weights` is w_ih and w_hh, and then b_ih and b_hh or nothing. Returns the output's rows,
// and the last states. The caller has checked the shapes.
Tensors recurrent_layer(const at::Tensor& input, at::IntArrayRef batch_sizes, at::TensorList states,
                        at::TensorList weights, bool is_reversed);

// The same for nn.RNN, whose step is only two of torch's ops, and so needs no kernel.
Tensors plain_recurrent_layer(const at::Tensor& input, at::IntArrayRef batch_sizes,
                              const at::Tensor& h, at::TensorList weights, bool is_reversed,
                              bool is_relu);

}  // namespace mydev
