// Pooling: one work-item per element of the result.

#include <algorithm>
#include <array>

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

const std::string kWindows = R"(
typedef struct {
  long window[2], stride[2], padding[2], counts_padding, divisor;
} Pool;

// The part of a window that is in the input, and how far it reaches with the padding.
typedef struct {
  long begin, end, padded;
} Span;

Span span_of(const Pool* pool, int axis, long at, long size) {
  const long begin = at * pool->stride[axis] - pool->padding[axis];
  const long end = min(begin + pool->window[axis], size + pool->padding[axis]);
  const Span span = {max(begin, 0L), min(end, size), end - begin};
  return span;
}

T divisor_of(const Pool* pool, Span rows, Span columns) {
  return pool->divisor          ? pool->divisor
         : pool->counts_padding ? rows.padded * columns.padded
                                : (rows.end - rows.begin) * (columns.end - columns.begin);
}

// Declares y and x, this work-item's place in its plane of `out`, and moves `in` to that plane.
#define EACH_PLACE                                                            \
  EACH(count);                                                                \
  const long x = i % out_view.sizes[2], y = i / out_view.sizes[2] % out_view.sizes[1]; \
  const long height = in_view.sizes[1], width = in_view.sizes[2];             \
  in += in_view.offset + i / out_view.sizes[2] / out_view.sizes[1] * height * width
#define EACH_IN_WINDOW(j)                                                     \
  const Span rows = span_of(&pool, 0, y, height), columns = span_of(&pool, 1, x, width); \
  for (long row = rows.begin; row < rows.end; ++row)                          \
    for (long j = row * width + columns.begin; j < row * width + columns.end; ++j)
)";

const std::string kMaxPool = kWindows + R"(
KERNEL(IN(T, in), OUT(T, out), OUT(long, indices), long count, Pool pool) {
  EACH_PLACE;
  long best = -1;
  EACH_IN_WINDOW(j) {
    if (best < 0 || in[j] > in[best] || isnan(in[j])) best = j;
  }
  out[out_view.offset + i] = in[best];
  indices[indices_view.offset + i] = best;
}
)";

const std::string kAverageForward = kWindows + R"(
KERNEL(IN(T, in), OUT(T, out), long count, Pool pool) {
  EACH_PLACE;
  T sum = 0;
  EACH_IN_WINDOW(j) sum += in[j];
  out[out_view.offset + i] = sum / divisor_of(&pool, rows, columns);
}
)";

// Each value of the input collects from the windows that hold it.
const std::string kAverageBackward = kWindows + R"(
#define EACH_WINDOW(at, axis, place, size)                                                  \
  for (long at = min((place + pool.padding[axis]) / pool.stride[axis], size - 1);           \
       at >= 0 && at * pool.stride[axis] + pool.window[axis] > place + pool.padding[axis]; --at)
KERNEL(IN(T, in), OUT(T, out), long count, Pool pool) {
  EACH_PLACE;
  T sum = 0;
  EACH_WINDOW(row, 0, y, height) EACH_WINDOW(column, 1, x, width) {
    sum += in[row * width + column] / divisor_of(&pool, span_of(&pool, 0, row, out_view.sizes[1]),
                                                 span_of(&pool, 1, column, out_view.sizes[2]));
  }
  out[out_view.offset + i] = sum;
}
)";

std::function<void(Call&)> pooling(const std::string& source) {
  return [source](Call& call) {
    std::array<MydevScalar, 8> pool{};
    std::ranges::copy(call.scalars, pool.begin());
    const int64_t count = call.operands[1].count();
    std::vector<Argument> arguments(call.operands.begin(), call.operands.end());
    arguments.insert(arguments.end(), {count, Argument::of(pool)});
    call.run(source, groups_for(count), arguments);
  };
}

const Offer kPooling[] = {
    {MYDEV_MAX_POOL2D, kFloats, pooling(kMaxPool)},
    {MYDEV_AVG_POOL2D_FORWARD, kFloats, pooling(kAverageForward)},
    {MYDEV_AVG_POOL2D_BACKWARD, kFloats, pooling(kAverageBackward)},
};

}  // namespace
}  // namespace opencl
