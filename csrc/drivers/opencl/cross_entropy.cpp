// Cross-entropy: one work-group a row. drivers/host/kernels/cross_entropy.cpp derives the formulas.
// T is the dtype of the sums, and each operand is read and written in a dtype of its own.

#include <algorithm>

#include "drivers/opencl/bad_index.h"

namespace opencl {
namespace {

// Each View has the classes taken out: it places a row, and strides[MAX_DIMS - 1] steps along it.
const std::string kCommon = R"(
enum { MAX, LOG_SUM, MASS };

typedef struct {
  global uchar* data;
  long dtype, first, step;
} Row;

Row row_of(global uchar* data, const View* view, long number) {
  const Row row = {data, view->dtype, place(view, number), view->strides[MAX_DIMS - 1]};
  return row;
}

T load(Row row, long c) {
  const long at = row.first + c * row.step;
  if (row.dtype == FLOAT16) return vload_half(at, (global half*)row.data);
  if (row.dtype == BFLOAT16) return from_bfloat16(((global ushort*)row.data)[at]);
#ifdef cl_khr_fp64
  if (row.dtype != FLOAT32) return ((global double*)row.data)[at];
#endif
  return ((global float*)row.data)[at];
}

void store(Row row, long c, T value) {
  const long at = row.first + c * row.step;
  if (row.dtype == FLOAT16) {
    vstore_half((float)value, at, (global half*)row.data);
  } else if (row.dtype == BFLOAT16) {
    ((global ushort*)row.data)[at] = to_bfloat16(value);
  } else if (row.dtype == FLOAT32) {
    ((global float*)row.data)[at] = value;
  } else {
#ifdef cl_khr_fp64
    ((global double*)row.data)[at] = value;
#endif
  }
}

#define OPERAND(name) global uchar* name##_data, View name##_view
#define ROW(name) const Row name = row_of(name##_data, &name##_view, row)
#define SHARED_PARAMETERS \
  long classes, long ignore_index, T kept, T spread, OPERAND(x), OPERAND(target), OPERAND(weight), \
  OPERAND(loss), OPERAND(state), OPERAND(divisor)
#define SHARED_ROWS                                                               \
  ROW(x); ROW(target); ROW(weight); ROW(loss); ROW(state);                        \
  const bool has_index = target.dtype == INT64;                                   \
  const long index = has_index ? ((global long*)target.data)[target.first] : -1;  \
  const bool is_ignored = has_index && index == ignore_index
#define WEIGHT(c) (weight.dtype ? load(weight, c) : 1)
#define DENSE(c) (WEIGHT(c) * ((has_index ? 0 : load(target, c) * kept) + spread))
)";

// A group takes a few rows in turn. `sums` gets their loss, and their share of the divisor.
const std::string kForward = kCommon + kReportSource + R"(
KERNEL(SHARED_PARAMETERS, long rows, long each, long per_row, OUT(T, sums), OUT(long, note)) {
  local T shared[GROUP];
  T losses = 0, shares = 0;
  const long first = get_group_id(0) * each;
  for (long row = first; row < min(first + each, rows); ++row) {
    SHARED_ROWS;
    T top = -INFINITY;
    ACROSS(c, classes) {
      const T value = load(x, c);
      top = GREATER(top, value);
    }
    ACROSS_GROUP(top, GREATER, shared);
    Sum exps = {0, 0}, masses = {0, 0}, dots = {0, 0};
    ACROSS(c, classes) {
      const T shifted = load(x, c) - top;
      add(&exps, exp(shifted));
      if (!has_index || spread != 0) {
        add(&masses, DENSE(c));
        add(&dots, DENSE(c) * shifted);
      }
    }
    T sum = exps.value, mass = masses.value, dot = dots.value;
    ACROSS_GROUP(sum, SUM, shared);
    ACROSS_GROUP(mass, SUM, shared);
    ACROSS_GROUP(dot, SUM, shared);
    if (get_local_id(0) == 0) {
      const T log_sum = log(sum);
      T value = mass * log_sum - dot, share = 1;
      if (is_ignored) {
        mass = value = share = 0;
      } else if (has_index && index >= 0 && index < classes) {
        share = WEIGHT(index);
        mass += kept * share;
        value += kept * share * (log_sum - (load(x, index) - top));
      } else if (has_index) {
        mass = value = NAN;
        REPORT(index, row);
      }
      store(state, MAX, top);
      store(state, LOG_SUM, log_sum);
      store(state, MASS, mass);
      if (per_row) store(loss, 0, value);
      losses += value;
      shares += share;
    }
  }
  if (get_local_id(0) != 0) return;
  AT(sums, 2 * get_group_id(0)) = losses;
  AT(sums, 2 * get_group_id(0) + 1) = shares;
}
)";

// One work-group.
const std::string kTotal = kCommon + R"(
KERNEL(OPERAND(loss), OPERAND(divisor), long per_row, long is_mean, long rows, IN(T, sums)) {
  local T shared[GROUP];
  Sum losses = {0, 0}, weights = {0, 0};
  ACROSS(row, rows) {
    add(&losses, AT(sums, 2 * row));
    add(&weights, AT(sums, 2 * row + 1));
  }
  T total = losses.value, shares = weights.value;
  ACROSS_GROUP(total, SUM, shared);
  ACROSS_GROUP(shares, SUM, shared);
  if (get_local_id(0) != 0) return;

  const long row = 0;
  ROW(loss); ROW(divisor);
  store(divisor, 0, is_mean ? shares : 1);
  if (!per_row) store(loss, 0, is_mean ? total / shares : total);
}
)";

const std::string kBackward = kCommon + R"(
KERNEL(SHARED_PARAMETERS, OPERAND(grad_x), OPERAND(grad_target)) {
  const long row = get_group_id(0);
  SHARED_ROWS; ROW(divisor); ROW(grad_x); ROW(grad_target);
  const T g = is_ignored ? 0 : load(loss, 0) / load(divisor, 0);
  const T top = load(state, MAX), log_sum = load(state, LOG_SUM), mass = load(state, MASS);
  ACROSS(c, classes) {
    const T log_softmax = load(x, c) - top - log_sum;
    const T q = DENSE(c) + (c == index ? kept * WEIGHT(c) : 0);
    if (grad_x.dtype) store(grad_x, c, g * mass * exp(log_softmax) - (q == 0 ? 0 : g * q));
    if (grad_target.dtype) store(grad_target, c, -g * kept * WEIGHT(c) * log_softmax);
  }
}
)";

enum { kLogits, kTarget, kWeight, kLoss, kState, kDivisor };

// Moves the dimension of the classes, if the operand has one, to the last slot.
Operand as_rows(const Call& call, size_t which) {
  Operand view = call.operands[which];
  const bool has_classes = which == kWeight || view.ndim == call.operands[kLogits].ndim;
  if (view.dtype == MYDEV_ABSENT || !has_classes) return view;
  const int dim = which == kWeight ? 0 : 1;
  std::rotate(view.sizes + dim, view.sizes + dim + 1, std::end(view.sizes));
  std::rotate(view.strides + dim, view.strides + dim + 1, std::end(view.strides));
  --view.ndim;
  return view;
}

constexpr int64_t kRowsPerGroup = 4;

MydevDtype dtype_of_sums(const Call& call) {
  return call.dtype == MYDEV_FLOAT64 ? MYDEV_FLOAT64 : MYDEV_FLOAT32;
}

void run_on_rows(const Call& call, const std::string& source, int64_t groups,
                 const std::vector<Argument>& more = {}) {
  const int64_t classes = call.operands[kLogits].sizes[1];
  const double smoothing = call.scalars[2].real;
  std::vector<Argument> arguments{classes, call.integer(1),
                                  Argument::real(1 - smoothing, call.dtype),
                                  Argument::real(smoothing / classes, call.dtype)};
  for (size_t i = 0; i < call.operands.size(); ++i) arguments.push_back(as_rows(call, i));
  arguments.insert(arguments.end(), more.begin(), more.end());
  launch(call.stream, source, dtype_of_sums(call), groups, arguments);
}

Operand sums_of_rows(Call& call) {
  return call.scratch(dtype_of_sums(call),
                      {(as_rows(call, kLogits).count() + kRowsPerGroup - 1) / kRowsPerGroup, 2});
}

void cross_entropy(Call& call) {
  const int64_t per_row = call.integer(0) == MYDEV_REDUCE_NONE,
                is_mean = call.integer(0) == MYDEV_REDUCE_MEAN;
  const Operand sums = sums_of_rows(call);
  with_note(
      call,
      [&](const Operand& note) {
        run_on_rows(call, kForward, sums.sizes[0],
                    {as_rows(call, kLogits).count(), kRowsPerGroup, per_row, sums, note});
      },
      [classes = call.operands[kLogits].sizes[1], ignore_index = call.integer(1)](int64_t target,
                                                                                  int64_t row) {
        return "cross_entropy: target " + std::to_string(target) + " at row " +
               std::to_string(row) + " is out of bounds for " + std::to_string(classes) +
               " classes (ignore_index is " + std::to_string(ignore_index) + ")";
      });
  launch(call.stream, kTotal, dtype_of_sums(call), 1,
         {call.operands[kLoss], call.operands[kDivisor], per_row, is_mean, sums.count() / 2, sums});
}

const Offer kCrossEntropy[] = {
    {MYDEV_CROSS_ENTROPY_FORWARD, kFloats + kHalves, cross_entropy,
     [](Call& call) { sums_of_rows(call), note_of(call); }},
    {MYDEV_CROSS_ENTROPY_BACKWARD, kFloats + kHalves,
     [](Call& call) { run_on_rows(call, kBackward, as_rows(call, kLogits).count()); }},
};

}  // namespace
}  // namespace opencl
