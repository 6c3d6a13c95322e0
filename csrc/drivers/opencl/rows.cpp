// Kernels along the last dimension. All but the sort have one work-group per row.

#include <bit>

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

int64_t row_length(const Call& call) {
  return call.operands[0].sizes[call.operands[0].ndim - 1];
}

std::function<void(Call&)> on_rows(const std::string& source) {
  return [source](Call& call) {
    std::vector<Argument> arguments(call.operands.begin(), call.operands.end());
    arguments.push_back(row_length(call));
    if (!call.scalars.empty()) arguments.push_back(call.integer(0));
    call.run(source, call.operands[0].count() / row_length(call), arguments);
  };
}

const std::string kArgExtreme = R"(
#define BEATS(x, y) (!IS_NAN(y) && (IS_NAN(x) || (x) COMPARE (y)))
#define BETTER(i, j) \
  (BEATS(IN_ROW(in, j), IN_ROW(in, i)) ? (j) : BEATS(IN_ROW(in, i), IN_ROW(in, j)) ? (i) : min(i, j))
KERNEL(IN(T, in), OUT(long, out), long length) {
  local long shared[GROUP];
  TO_ROW(in, get_group_id(0));
  long best = 0;
  ACROSS(j, length) best = BETTER(best, j);
  ACROSS_GROUP(best, BETTER, shared);
  if (get_local_id(0) == 0) AT(out, get_group_id(0)) = best;
}
)";

// Each work-item has a run of the row, and starts from the totals of the runs before it.
constexpr const char* kCumsum = R"(
KERNEL(IN(T, in), OUT(T, out), long length) {
  local T totals[GROUP];
  TO_ROW(in, get_group_id(0)); TO_ROW(out, get_group_id(0));
  const long each = (length + GROUP - 1) / GROUP, lane = get_local_id(0);
  const long begin = lane * each, end = min(begin + each, length);
  Sum own = {0, 0}, sum = {0, 0};
  for (long j = begin; j < end; ++j) add(&own, IN_ROW(in, j));
  totals[lane] = own.value;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (long other = 0; other < lane && begin < end; ++other) add(&sum, totals[other]);
  for (long j = begin; j < end; ++j) {
    add(&sum, IN_ROW(in, j));
    IN_ROW(out, j) = sum.value;
  }
}
)";

constexpr const char* kSoftmaxForward = R"(
KERNEL(IN(T, in), OUT(T, out), long length, long is_log) {
  local T shared[GROUP];
  TO_ROW(in, get_group_id(0)); TO_ROW(out, get_group_id(0));
  T top = -INFINITY;
  ACROSS(j, length) top = GREATER(top, IN_ROW(in, j));
  ACROSS_GROUP(top, GREATER, shared);
  Sum sum = {0, 0};
  ACROSS(j, length) add(&sum, exp(IN_ROW(in, j) - top));
  ACROSS_GROUP(sum.value, SUM, shared);
  const T log_sum = log(sum.value);
  ACROSS(j, length) {
    const T shifted = IN_ROW(in, j) - top;
    IN_ROW(out, j) = is_log ? shifted - log_sum : exp(shifted) / sum.value;
  }
}
)";

constexpr const char* kSoftmaxBackward = R"(
KERNEL(IN(T, grad), IN(T, y), OUT(T, out), long length, long is_log) {
  local T shared[GROUP];
  TO_ROW(grad, get_group_id(0)); TO_ROW(y, get_group_id(0)); TO_ROW(out, get_group_id(0));
  Sum sum = {0, 0};
  ACROSS(j, length) add(&sum, IN_ROW(grad, j) * (is_log ? 1 : IN_ROW(y, j)));
  ACROSS_GROUP(sum.value, SUM, shared);
  ACROSS(j, length) {
    const T g = IN_ROW(grad, j), p = IN_ROW(y, j);
    IN_ROW(out, j) = is_log ? g - exp(p) * sum.value : (g - sum.value) * p;
  }
}
)";

// One pass of a merge sort of indices, whose runs of `width` are sorted. An index's new place is
// its place in its own run, plus how many of the neighbouring run come before it.
constexpr const char* kMerge = R"(
#define IS_LESS(x, y) (!IS_NAN(x) && (IS_NAN(y) || (x) < (y)))
#define PRECEDES(x, y) (is_descending ? IS_LESS(y, x) : IS_LESS(x, y))
#define INDEX(j) (width == 1 ? (j) : IN_ROW(from, j))
KERNEL(IN(T, in), IN(long, from), OUT(long, to), OUT(T, values), long count, long length, long width,
       long is_descending) {
  EACH(count);
  const long row = i / length, j = i % length;
  TO_ROW(in, row); TO_ROW(from, row); TO_ROW(to, row); TO_ROW(values, row);
  const long own = j / width * width, other = own ^ width, index = INDEX(j);
  const T x = IN_ROW(in, index);
  long low = other, high = max(other, min(other + width, length));
  while (low < high) {
    const long middle = (low + high) / 2;
    const T y = IN_ROW(in, INDEX(middle));
    if (other < own ? !PRECEDES(x, y) : PRECEDES(y, x)) low = middle + 1; else high = middle;
  }
  const long target = min(own, other) + (j - own) + (low - other);
  IN_ROW(to, target) = index;
  IN_ROW(values, target) = x;
}
)";

Operand spare_indices(Call& call) {
  return call.scratch(MYDEV_INT64, call.operands[0].shape());
}

void sort(Call& call) {
  const int64_t count = call.operands[0].count(), length = row_length(call);
  const Operand indices[] = {call.operands[2], spare_indices(call)};
  int64_t width = 1;
  for (int left = std::max<int>(std::bit_width<uint64_t>(length - 1), 1); left > 0;
       --left, width *= 2) {
    call.run(kMerge, groups_for(count),
             {call.operands[0], indices[left % 2], indices[(left - 1) % 2], call.operands[1], count,
              length, width, call.integer(0)});
  }
}

const Offer kRowKernels[] = {
    {MYDEV_ARGMAX, kFloats + kIntegers, on_rows("#define COMPARE >" + kArgExtreme)},
    {MYDEV_ARGMIN, kFloats + kIntegers, on_rows("#define COMPARE <" + kArgExtreme)},
    {MYDEV_CUMSUM, kFloats + kLong, on_rows(kCumsum)},
    {MYDEV_SOFTMAX_FORWARD, kFloats, on_rows(kSoftmaxForward)},
    {MYDEV_SOFTMAX_BACKWARD, kFloats, on_rows(kSoftmaxBackward)},
    {MYDEV_SORT, kFloats + kIntegers + kBool, sort, spare_indices},
};

}  // namespace
}  // namespace opencl
