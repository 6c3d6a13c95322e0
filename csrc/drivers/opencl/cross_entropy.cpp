// Cross-entropy: one work-group a row. drivers/host/kernels/cross_entropy.cpp derives the formulas.
// T is the dtype of the sums, and each operand is read and written in a dtype of its own.

#include <algorithm>

#include "drivers/opencl/program.h"

namespace opencl {
namespace {

static_assert(MYDEV_INT64 == 1 && MYDEV_FLOAT16 == 2 && MYDEV_BFLOAT16 == 3 && MYDEV_FLOAT32 == 4);

// Each View has the classes taken out: it places a row, and strides[MAX_DIMS - 1] steps along it.
constexpr const char* kCommon = R"(
enum { INT64 = 1, FLOAT16, BFLOAT16, FLOAT32 };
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
  if (row.dtype == BFLOAT16) return as_float((uint)((global ushort*)row.data)[at] << 16);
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
    const uint bits = as_uint((float)value);  // To the nearest, and ties to even.
    ((global ushort*)row.data)[at] = isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  } else if (row.dtype == FLOAT32) {
    ((global float*)row.data)[at] = value;
  } else {
#ifdef cl_khr_fp64
    ((global double*)row.data)[at] = value;
#endif
  }
}

// Kahan's sum. A lane may add thousands of terms of one size, whose roundings do not cancel.
typedef struct {
  T value, lost;
} Sum;

void add(Sum* sum, T term) {
  const T corrected = term - sum->lost, value = sum->value + corrected;
  sum->lost = isfinite(value) ? (value - sum->value) - corrected : 0;
  sum->value = value;
}

#define OPERAND(name) global uchar* name##_data, View name##_view
#define ROW(name) const Row name = row_of(name##_data, &name##_view, get_group_id(0))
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
#define EACH_CLASS(c) for (long c = get_local_id(0); c < classes; c += GROUP)
)";

// `sums` gets each row's loss, and its share of the divisor. `bad` gets a row's bad class index.
constexpr const char* kForward = R"(
kernel void run(SHARED_PARAMETERS, long per_row, global T* sums, global long* bad) {
  local T shared[GROUP];
  SHARED_ROWS;
  T top = -INFINITY;
  EACH_CLASS(c) {
    const T value = load(x, c);
    top = GREATER(top, value);
  }
  ACROSS_GROUP(top, GREATER, shared);
  Sum exps = {0, 0}, masses = {0, 0}, dots = {0, 0};
  EACH_CLASS(c) {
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
  if (get_local_id(0) != 0) return;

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
  }
  store(state, MAX, top);
  store(state, LOG_SUM, log_sum);
  store(state, MASS, mass);
  if (per_row) store(loss, 0, value);
  sums[2 * get_group_id(0)] = value;
  sums[2 * get_group_id(0) + 1] = share;
  const bool is_bad = has_index && !is_ignored && (index < 0 || index >= classes);
  bad[get_group_id(0)] = is_bad ? index : 0;
}
)";

// One work-group. It leaves the first bad index, or 0, in bad[0], and its row in bad[1].
constexpr const char* kTotal = R"(
kernel void run(OPERAND(loss), OPERAND(divisor), long per_row, long is_mean, long rows,
                global const T* sums, global long* bad) {
  local T shared[GROUP];
  Sum losses = {0, 0}, weights = {0, 0};
  for (long row = get_local_id(0); row < rows; row += GROUP) {
    add(&losses, sums[2 * row]);
    add(&weights, sums[2 * row + 1]);
  }
  T total = losses.value, shares = weights.value;
  ACROSS_GROUP(total, SUM, shared);
  ACROSS_GROUP(shares, SUM, shared);
  if (get_local_id(0) != 0) return;

  ROW(loss); ROW(divisor);
  store(divisor, 0, is_mean ? shares : 1);
  if (!per_row) store(loss, 0, is_mean ? total / shares : total);
  long row = isnan(total) ? 0 : rows - 1;
  while (row < rows - 1 && bad[row] == 0) ++row;
  bad[0] = bad[row];
  bad[1] = row;
}
)";

constexpr const char* kBackward = R"(
kernel void run(SHARED_PARAMETERS, OPERAND(grad_x), OPERAND(grad_target)) {
  SHARED_ROWS; ROW(divisor); ROW(grad_x); ROW(grad_target);
  const T g = is_ignored ? 0 : load(loss, 0) / load(divisor, 0);
  const T top = load(state, MAX), log_sum = load(state, LOG_SUM), mass = load(state, MASS);
  EACH_CLASS(c) {
    const T log_softmax = load(x, c) - top - log_sum;
    const T q = DENSE(c) + (c == index ? kept * WEIGHT(c) : 0);
    if (grad_x.dtype) store(grad_x, c, g * mass * exp(log_softmax) - (q == 0 ? 0 : g * q));
    if (grad_target.dtype) store(grad_target, c, -g * kept * WEIGHT(c) * log_softmax);
  }
}
)";

enum Operand { kLogits, kTarget, kWeight, kLoss, kState, kDivisor };

// Moves the dimension of the classes, if the operand has one, to the last slot.
View as_rows(const Call& call, size_t which) {
  View view(call.operands[which]);
  const bool has_classes = which == kWeight || view.ndim == call.operands[kLogits].ndim;
  if (view.dtype == MYDEV_ABSENT || !has_classes) return view;
  const int dim = which == kWeight ? 0 : 1;
  std::rotate(view.sizes + dim, view.sizes + dim + 1, std::end(view.sizes));
  std::rotate(view.strides + dim, view.strides + dim + 1, std::end(view.strides));
  --view.ndim;
  return view;
}

Arguments arguments_of(const Call& call, MydevDtype type) {
  const int64_t classes = call.operands[kLogits].sizes[1];
  const double smoothing = call.scalars[2].real;
  Arguments arguments;
  arguments.value(classes).value(call.scalars[1].integer);
  arguments.real(1 - smoothing, type).real(smoothing / classes, type);
  for (size_t i = 0; i < call.operands.size(); ++i) {
    arguments.operand(call.operands[i], as_rows(call, i));
  }
  return arguments;
}

// A kernel can't fail, so it leaves a note, which is read back behind it.
void report_bad_target(const Call& call, const OwnedMemory& bad) {
  const auto note = std::make_shared<int64_t[]>(2);
  Event read = call.stream->enqueue("clEnqueueReadBuffer", cl.EnqueueReadBuffer, bad.get(), false,
                                    0, 2 * sizeof(int64_t), note.get());
  const int64_t classes = call.operands[kLogits].sizes[1], ignore_index = call.scalars[1].integer;
  call.stream->inspect_after(std::move(read), [=] {
    if (note[0] == 0) return;
    throw Failure(MYDEV_ERROR_INDEX,
                  "cross_entropy: target " + std::to_string(note[0]) + " at row " +
                      std::to_string(note[1]) + " is out of bounds for " + std::to_string(classes) +
                      " classes (ignore_index is " + std::to_string(ignore_index) + ")");
  });
}

struct Kernels {
  explicit Kernels(MydevDtype type)
      : type(type),
        rows(type, std::string(kCommon) + kForward),
        total(type, std::string(kCommon) + kTotal),
        gradient(type, std::string(kCommon) + kBackward) {}

  void forward(const Call& call) {
    const int64_t count = as_rows(call, kLogits).count(), reduction = call.scalars[0].integer;
    const int64_t per_row = reduction == MYDEV_REDUCE_NONE,
                  is_mean = reduction == MYDEV_REDUCE_MEAN;
    const OwnedMemory sums = allocate(2 * count * sizeof(double));
    const OwnedMemory bad = allocate((count + 1) * sizeof(int64_t));
    rows.launch(call.stream, count,
                arguments_of(call, type).value(per_row).value(sums.get()).value(bad.get()));
    Arguments arguments;
    arguments.operand(call.operands[kLoss]).operand(call.operands[kDivisor]);
    arguments.value(per_row).value(is_mean).value(count).value(sums.get()).value(bad.get());
    total.launch(call.stream, 1, arguments);
    if (call.operands[kTarget].dtype == MYDEV_INT64) report_bad_target(call, bad);
  }

  void backward(const Call& call) {
    gradient.launch(call.stream, as_rows(call, kLogits).count(), arguments_of(call, type));
  }

  MydevDtype type;
  Source rows, total, gradient;
};

const bool kAdded = [] {
  const auto narrow = std::make_shared<Kernels>(MYDEV_FLOAT32);
  for (const MydevDtype dtype : {MYDEV_FLOAT16, MYDEV_BFLOAT16, MYDEV_FLOAT32, MYDEV_FLOAT64}) {
    const auto kernels = dtype == MYDEV_FLOAT64 ? std::make_shared<Kernels>(dtype) : narrow;
    add_kernel({MYDEV_CROSS_ENTROPY_FORWARD, dtype, [=](const Call& c) { kernels->forward(c); }});
    add_kernel({MYDEV_CROSS_ENTROPY_BACKWARD, dtype, [=](const Call& c) { kernels->backward(c); }});
  }
  return true;
}();

}  // namespace
}  // namespace opencl
