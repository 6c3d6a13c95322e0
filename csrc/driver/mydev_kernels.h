/* The kernels that the runtime asks a driver for, by name. All are optional.
 *
 * Each entry lists the operands, then the scalars, in order. `?` marks an operand that may be
 * MYDEV_ABSENT. No operand is empty, and no output overlaps another operand unless its entry says
 * so. A backward kernel's operands are as its forward's, `?` included.
 *
 * T is the dtype that the kernel was looked up for. Sums are kept in A, which is float64 if T
 * is, and else float32. "Any T" is a floating-point dtype of 2 bytes or more, a signed integer,
 * uint8 or bool.
 */
#ifndef MYDEV_KERNELS_H
#define MYDEV_KERNELS_H

/* Pointwise ops. The name is that of an aten overload with the `pointwise` tag whose arguments are
 * tensors and numbers: "relu", "add.Tensor", "lerp.Scalar". One kernel serves its in-place and out=
 * forms too, and overloads that take a number in place of a tensor. The runtime casts other dtypes
 * to T. In version 1.0, T is floating-point and the result is T. From 1.1, it is any T, and
 * "floor_divide" counts as one too. An integer division by 0 may give any value.
 *
 *   each tensor argument   in   T, of the output's shape, with any strides; a `condition` or a
 *                               `mask` is bool
 *   output                 out  T, or bool if the op's result always is, with any strides; it may
 *                               be exactly one of the inputs
 *
 *   each number argument (real if T is floating-point, and else integer) */

/* Any other aten op, from 1.1. The name is the overload's in full, like "aten::dot" or
 * "aten::flip", and kernel_name() must list it. It serves that overload alone. torch's Meta
 * kernel shapes the results, and refuses most bad calls, but not all. T is the dtype of the first
 * operand. Operands have any strides, and the floating-point inputs have one dtype.
 *
 *   each tensor argument, and each of a list   in?
 *   each argument that the op writes           out  exactly that input
 *   each other result                          out
 *
 * The scalars are the other arguments, in order: an int or a bool (integer), a float or a Scalar
 * (real), a string (text). A list gives its length and then its items, and a list of tensors its
 * length alone. An optional one gives 0 for None, or 1 and then itself. A generator gives nothing,
 * but adds a key, as for MYDEV_UNIFORM, to the end of the inputs. Arguments that only describe a
 * result, such as its dtype, give nothing. */

/* A copy between two layouts. T is an integer that stands for every dtype of its size.
 *
 *   input     in   T, with any strides
 *   output    out  T, of the same shape, with any strides */
#define MYDEV_COPY "copy"

/* A copy between two dtypes, for any T, from 1.1. It rounds to the nearest floating-point value,
 * and towards zero for an integer.
 *
 *   input     in   T, with any strides
 *   output    out  another dtype that the driver has this kernel for, of the same shape, with any
 *                  strides */
#define MYDEV_CAST "cast"

/* Reductions, for floating-point T. amax and amin pass a NaN on. From 1.1, sum is also for int64,
 * and amax and amin for any T.
 *
 *   input     in   T, with any strides
 *   output    out  T, of the input's shape but with size 1 in each dimension that is reduced */
#define MYDEV_SUM "sum"
#define MYDEV_MEAN "mean"
#define MYDEV_AMAX "amax"
#define MYDEV_AMIN "amin"

/* The place of a row's extreme, for any T but bool, from 1.1. A NaN wins, and of equals the first.
 * Operands have any strides.
 *
 *   input     in   T [d..., N]
 *   output    out  int64 [d...] */
#define MYDEV_ARGMAX "argmax"
#define MYDEV_ARGMIN "argmin"

/* Each row's running sum, for floating-point T and int64, from 1.1. Operands have any strides.
 *
 *   input     in   T [d..., N]
 *   output    out  T [d..., N] */
#define MYDEV_CUMSUM "cumsum"

/* A stable sort of each row, for any T, from 1.1. A NaN is greater than all else. Operands have any
 * strides.
 *
 *   input     in   T [d..., N]
 *   values    out  T [d..., N]
 *   indices   out  int64 [d..., N]
 *
 *   is_descending (integer) */
#define MYDEV_SORT "sort"

/* output[d] = source[d, index_1[d], ..., index_k[d]], from 1.1. With strides of 0, that is also an
 * embedding, index_select and indexing. T is as for MYDEV_COPY. Operands have any strides.
 *
 *   source    in   T [d..., n_1, ..., n_k]
 *   each index    in   int64 [d...]
 *   output    out  T [d...]
 *
 *   wraps (integer; if 1, a negative index counts from the end)
 *
 * An index that is out of range touches no memory, and fails the kernel with MYDEV_ERROR_INDEX. */
#define MYDEV_GATHER "gather"

/* target[d, index_1[d], ..., index_k[d]] = values[d], from 1.1. Several values may go to one
 * element, also through a stride of 0, and any of them may stay. The rest is as for MYDEV_GATHER.
 *
 *   values    in   T [d...]
 *   each index    in   int64 [d...]
 *   target    out  T [d..., n_1, ..., n_k]; the other elements keep their values
 *
 *   wraps (integer) */
#define MYDEV_SCATTER "scatter"
/* The same with +=, for floating-point T and int64. All the values count, in any order. */
#define MYDEV_SCATTER_ADD "scatter_add"

/* Each row's softmax, for floating-point T, from 1.1. Operands have any strides.
 *
 *   input     in   T [d..., N]
 *   output    out  T [d..., N]
 *
 *   is_log (integer; if 1, it is log_softmax) */
#define MYDEV_SOFTMAX_FORWARD "softmax_forward"

/*   grad_output, output   in
 *   grad_input            out
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_SOFTMAX_BACKWARD "softmax_backward"

/* output = (input - mean) * invstd * weight + bias, for floating-point T, from 1.1: layer, group
 * and batch norm. Operands have any strides.
 *
 *   input          in   T
 *   weight, bias   in?  A, of the input's shape, mostly through strides of 0
 *   output         out  T, of the input's shape
 *   mean, invstd   out  A, of the input's shape but with size 1 in each dimension that they are
 *                       taken over; invstd is 1 / sqrt(variance + eps)
 *   variance       out? A, likewise; it is the biased one
 *
 *   eps (real) */
#define MYDEV_NORM_FORWARD "norm_forward"

/*   input, weight, grad_output, mean, invstd   in
 *   grad_input    out */
#define MYDEV_NORM_BACKWARD "norm_backward"

/* output = alpha * a @ b + beta * addend, for floating-point T. Operands have any strides.
 *
 *   a         in   T [B, M, K]
 *   b         in   T [B, K, N]
 *   addend    in?  T [B, M, N]; it is absent if beta is 0
 *   output    out  T [B, M, N]; it may be exactly the addend
 *
 *   alpha (real), beta (real) */
#define MYDEV_MATMUL "matmul"

/* The same, for a kernel that takes only products whose M, K and N are this long or longer. It is
 * asked for if there is no MYDEV_MATMUL. */
#define MYDEV_LARGE_MATMUL "large_matmul"
#define MYDEV_LARGE_MATMUL_SIDE 32

/* Convolutions over 1 to 3 dimensions, for floating-point T, from 1.1. Operands have any strides.
 *
 *   input     in   T [N, C, i...]
 *   weight    in   T [K, C / groups, r...]
 *   bias      in?  T [K]
 *   output    out  T [N, K, o...]
 *
 *   groups, and then stride, padding and dilation for each dimension in turn (integers) */
#define MYDEV_CONVOLUTION "convolution"

/* The input's gradient, which is also a transposed convolution.
 *
 *   grad_output, weight   in
 *   bias          in?  T [C]
 *   grad_input    out
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_CONVOLUTION_INPUT_GRADIENT "convolution_input_gradient"

/*   input, grad_output    in
 *   grad_weight           out
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_CONVOLUTION_WEIGHT_GRADIENT "convolution_weight_gradient"

/* output = softmax(scale * query @ key^T + mask) @ value, for floating-point T, from 1.1. Operands
 * have any strides. H is a multiple of G, and query head h uses head h / (H / G) of key and value.
 *
 *   query       in   T [B, H, L, D]
 *   key, value  in   T [B, G, S, D]
 *   mask        in?  T or float32 [B, H, L, S]
 *   output      out  T [B, H, L, D]
 *   logsumexp   out  A [B, H, L]; it and the output are 0 for a query that sees no key
 *
 *   scale (real), is_causal (integer; if 1, query i sees only keys 0 to i) */
#define MYDEV_ATTENTION_FORWARD "attention_forward"

/*   query, key, value, mask, output, logsumexp, grad_output   in
 *   grad_query, grad_key, grad_value                          out
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_ATTENTION_BACKWARD "attention_backward"

/* Some steps of one direction of a recurrent layer, for floating-point T, from 1.1. The N rows are
 * each step's in turn, and a step with n rows belongs to the first n of the B sequences. There are
 * G gates, in torch's order: 4 in an LSTM and 3 in a GRU. Operands are contiguous.
 *
 *   projected   in   T [N, G * H], the input's share of the gates, with its bias
 *   weight      in   T [G * H, H]
 *   bias        in?  T [G * H]
 *   h, c?       in   A [B, H]; only an LSTM has c
 *   output      out  T [N, H]
 *   h, c?       out  exactly the inputs, which become the states after the last step
 *   gates       out? exactly `projected`; it becomes the activated gates
 *   previous    out? T [N, H], the h that each row started from
 *   kept        out? T [N, H], whatever else backward wants; these three come together
 *
 *   is_reversed (integer; if 1, the last step comes first), then each step's rows (integers) */
#define MYDEV_RECURRENT_FORWARD "recurrent_forward"

/*   grad_output, weight, gates, previous, kept   in
 *   grad_h, grad_c?   in   A [B, H], for the states after the steps
 *   grad_h, grad_c?   out  exactly the inputs, which become those for the states before them
 *   grad_projected    out  T [N, G * H]
 *   grad_hidden       out? T [N, G * H], for h @ weight^T + bias; an LSTM's is grad_projected
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_RECURRENT_BACKWARD "recurrent_backward"

/* Batch normalisation in training, for floating-point T, from 1.1. It comes before
 * MYDEV_NORM_FORWARD. Operands are contiguous, and each channel has more than one value.
 *
 *   input           in   T [N, C, L]
 *   weight, bias    in?  A [C]
 *   running_mean, running_var   in?  A [C]; they come together
 *   output          out  T [N, C, L]
 *   mean, invstd    out  A [C], where invstd is 1 / sqrt(variance + eps)
 *   running_mean, running_var   out? exactly the inputs; the variance that goes in is unbiased
 *
 *   momentum (real), eps (real) */
#define MYDEV_BATCH_NORM_FORWARD "batch_norm_forward"

/* The steps of optimizers: one formula on many tensors, for floating-point T, from 1.1. It is
 * computed in A. Each operand below is a list, with one contiguous T [N] for each tensor.
 *
 *   x, and y and z where the formula has them   in
 *   output    out  each may be exactly one of its own inputs
 *
 *   s (real), one for each tensor */
#define MYDEV_FOREACH_ADD "foreach_add"               /* x + s */
#define MYDEV_FOREACH_MUL "foreach_mul"               /* x * s */
#define MYDEV_FOREACH_DIV "foreach_div"               /* x / s */
#define MYDEV_FOREACH_SQRT "foreach_sqrt"             /* sqrt(x) */
#define MYDEV_FOREACH_ADD_SCALED "foreach_add_scaled" /* x + s * y */
#define MYDEV_FOREACH_LERP "foreach_lerp"             /* x + s * (y - x) */
#define MYDEV_FOREACH_ADDCMUL "foreach_addcmul"       /* x + s * y * z */
#define MYDEV_FOREACH_ADDCDIV "foreach_addcdiv"       /* x + s * y / z */

/* Random numbers, for floating-point T, from 1.1. The same key must give the same numbers. uniform
 * is also for int64.
 *
 *   key       in   int64 []
 *   output    out  T [N], contiguous
 *
 *   uniform: low, high (real, or integer for int64); a number is at least low, and under high
 *   normal: mean, std (real) */
#define MYDEV_UNIFORM "uniform"
#define MYDEV_NORMAL "normal"

/* Dropout's mask, for a T of int64. The same key must give the same mask.
 *
 *   key       in   int64 []
 *   mask      out  uint8 [N], contiguous; each is 0 with probability p, and else 1
 *
 *   p (real, from 0 to under 1) */
#define MYDEV_RANDOM_MASK "random_mask"

/* output = input * mask * scale, for floating-point T. Operands are contiguous.
 *
 *   input     in   T [N]
 *   mask      in   uint8 [N], each 0 or 1
 *   output    out  T [N]
 *
 *   scale (real) */
#define MYDEV_MASKED_SCALE "masked_scale"

/* Max pooling, for floating-point T. Operands are contiguous. Of equal values the first wins, and
 * of NaNs the last. Every window holds a value of the input.
 *
 *   input     in   T [P, H, W], where H and W are under 32768
 *   output    out  T [P, H', W']
 *   indices   out  int64 [P, H', W'], each row * W + column
 *
 *   window, stride, padding: each two integers, for H and then W. No window is over 64. */
#define MYDEV_MAX_POOL2D "max_pool2d"

/* Average pooling, for floating-point T, from 1.1. Operands are contiguous. Every window holds a
 * value of the input, and one that passes the padding's end is cut there. The limits on sizes are
 * those of MYDEV_MAX_POOL2D.
 *
 *   input     in   T [P, H, W]
 *   output    out  T [P, H', W']
 *
 *   window, stride, padding: each two integers, for H and then W; counts_padding (integer), and
 *   divisor (integer; if 0, it is how many values the window counts) */
#define MYDEV_AVG_POOL2D_FORWARD "avg_pool2d_forward"

/*   grad_output   in
 *   grad_input    out
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_AVG_POOL2D_BACKWARD "avg_pool2d_backward"

/* Cross-entropy. Operands have any strides. There is one row for each index of [N, d...].
 *
 *   logits    in   T [N, C, d...]
 *   target    in   int64 [N, d...] of class indices, or any float [N, C, d...] of probabilities
 *   weight    in?  any float [C]
 *   loss      out  any float, [N, d...] if there is no reduction, else []
 *   state     out  A [N, MYDEV_CROSS_ENTROPY_STATE, d...], whatever backward wants to know of a row
 *   divisor   out  A [], what the mean divides by; 1 for the other reductions
 *
 *   reduction (integer, a MydevReduction), ignore_index (integer), label_smoothing (real)
 *
 * A class index that is out of range fails the kernel with MYDEV_ERROR_INDEX. */
#define MYDEV_CROSS_ENTROPY_FORWARD "cross_entropy_forward"
#define MYDEV_CROSS_ENTROPY_STATE 3

/*   logits, target, weight, grad_loss, state, divisor   in; grad_loss is shaped like loss
 *   grad_logits   out?  T [N, C, d...]
 *   grad_target   out?  the dtype and shape of a probability target
 *
 *   The scalars are those of the forward kernel. */
#define MYDEV_CROSS_ENTROPY_BACKWARD "cross_entropy_backward"

typedef enum { MYDEV_REDUCE_NONE = 0, MYDEV_REDUCE_MEAN = 1, MYDEV_REDUCE_SUM = 2 } MydevReduction;

/* RMS normalisation over the last dimension. Operands have any strides.
 *
 *   input     in   T [N, D]
 *   weight    in?  T [D]
 *   output    out  T [N, D]
 *   scale     out  A [N], 1 / sqrt(mean(input^2) + eps)
 *
 *   eps (real) */
#define MYDEV_RMS_NORM_FORWARD "rms_norm_forward"

/*   input, weight, grad_output, scale   in
 *   grad_input    out?  T [N, D]
 *   grad_weight   out?  T [D] */
#define MYDEV_RMS_NORM_BACKWARD "rms_norm_backward"

#endif /* MYDEV_KERNELS_H */
