// Sums, extremes and norms: one work-group per element of the result.

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

// `sizes` has the sizes of the dimensions that are reduced, and 1 for the others.
constexpr const char* kSlices = R"(
typedef struct {
  long count;
  uint sizes[MAX_DIMS];
} Slice;

// After TO_SLICE(x), IN_SLICE(x, j) is element j of this group's slice of x.
#define TO_SLICE(name) const View name##_slice = slice_of(name##_view, slice)
#define IN_SLICE(name, j) name[place(&name##_slice, j)]
View slice_of(View view, Slice slice) {
  View kept = view, within = view;
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (slice.sizes[dim] != 1) kept.sizes[dim] = 1;
    within.sizes[dim] = slice.sizes[dim];
  }
  within.offset = place(&kept, get_group_id(0));
  return within;
}
)";

struct Slice {
  Slice(const Operand& input, const Operand& reduced) {
    for (int dim = 0; dim < input.ndim; ++dim)
      count *= sizes[dim] = reduced.sizes[dim] == 1 ? input.sizes[dim] : 1;
  }

  int64_t count = 1;
  uint32_t sizes[MYDEV_MAX_DIMS] = {};
};

// The slices are those of the operand `reduced`, and the first operand is a whole input.
std::function<void(Call&)> on_slices(const std::string& source, size_t reduced) {
  return [source = kSlices + source, reduced](Call& call) {
    std::vector<Argument> arguments(call.operands.begin(), call.operands.end());
    arguments.push_back(Argument::of(Slice(call.operands[0], call.operands[reduced])));
    if (!call.scalars.empty()) arguments.push_back(call.real(0));
    call.run(source, call.operands[reduced].count(), arguments);
  };
}

const std::string kSum = R"(
KERNEL(IN(T, in), OUT(T, out), Slice slice) {
  local T shared[GROUP];
  TO_SLICE(in);
  Sum sum = {0, 0};
  ACROSS(j, slice.count) add(&sum, IN_SLICE(in, j));
  ACROSS_GROUP(sum.value, SUM, shared);
  if (get_local_id(0) == 0) AT(out, get_group_id(0)) = sum.value / DIVISOR;
}
)";

const std::string kExtreme = R"(
KERNEL(IN(T, in), OUT(T, out), Slice slice) {
  local T shared[GROUP];
  TO_SLICE(in);
  T best = IN_SLICE(in, 0);
  ACROSS(j, slice.count) {
    const T x = IN_SLICE(in, j);
    best = BETTER(best, x);
  }
  ACROSS_GROUP(best, BETTER, shared);
  if (get_local_id(0) == 0) AT(out, get_group_id(0)) = best;
}
)";

const std::string kNormForward = R"(
KERNEL(IN(T, in), IN(T, weight), IN(T, bias), OUT(T, out), OUT(T, mean), OUT(T, invstd), OUT(T, variance),
       Slice slice, T eps) {
  local T shared[GROUP];
  TO_SLICE(in); TO_SLICE(weight); TO_SLICE(bias); TO_SLICE(out);
  Sum sum = {0, 0}, squares = {0, 0};
  ACROSS(j, slice.count) add(&sum, IN_SLICE(in, j));
  ACROSS_GROUP(sum.value, SUM, shared);
  const T centre = sum.value / slice.count;
  ACROSS(j, slice.count) {
    const T x = IN_SLICE(in, j) - centre;
    add(&squares, x * x);
  }
  ACROSS_GROUP(squares.value, SUM, shared);
  const T spread = squares.value / slice.count, scale = 1 / sqrt(spread + eps);
  ACROSS(j, slice.count) {
    IN_SLICE(out, j) = (IN_SLICE(in, j) - centre) * scale * (weight_view.dtype ? IN_SLICE(weight, j) : 1) +
                 (bias_view.dtype ? IN_SLICE(bias, j) : 0);
  }
  if (get_local_id(0) != 0) return;
  AT(mean, get_group_id(0)) = centre;
  AT(invstd, get_group_id(0)) = scale;
  if (variance_view.dtype) AT(variance, get_group_id(0)) = spread;
}
)";

// With g = grad * weight and the normalised input n, it is (g - mean(g) - n * mean(g * n)) *
// invstd.
const std::string kNormBackward = R"(
#define G(j) (IN_SLICE(grad, j) * (weight_view.dtype ? IN_SLICE(weight, j) : 1))
#define N(j) ((IN_SLICE(in, j) - centre) * scale)
KERNEL(IN(T, in), IN(T, weight), IN(T, grad), IN(T, mean), IN(T, invstd), OUT(T, out), Slice slice) {
  local T shared[GROUP];
  TO_SLICE(in); TO_SLICE(grad); TO_SLICE(weight); TO_SLICE(out);
  const T centre = AT(mean, get_group_id(0)), scale = AT(invstd, get_group_id(0));
  Sum sum = {0, 0}, dot = {0, 0};
  ACROSS(j, slice.count) {
    const T g = G(j);
    add(&sum, g);
    add(&dot, g * N(j));
  }
  ACROSS_GROUP(sum.value, SUM, shared);
  ACROSS_GROUP(dot.value, SUM, shared);
  ACROSS(j, slice.count) IN_SLICE(out, j) = (G(j) - (sum.value + N(j) * dot.value) / slice.count) * scale;
}
)";

const Offer kReductions[] = {
    {MYDEV_SUM, kFloats + kLong, on_slices("#define DIVISOR 1" + kSum, 1)},
    {MYDEV_MEAN, kFloats, on_slices("#define DIVISOR slice.count" + kSum, 1)},
    {MYDEV_AMAX, kFloats + kIntegers + kBool, on_slices("#define BETTER GREATER" + kExtreme, 1)},
    {MYDEV_AMIN, kFloats + kIntegers + kBool, on_slices("#define BETTER LESSER" + kExtreme, 1)},
    {MYDEV_NORM_FORWARD, kFloats, on_slices(kNormForward, 4)},
    {MYDEV_NORM_BACKWARD, kFloats, on_slices(kNormBackward, 3)},
};

}  // namespace
}  // namespace opencl
