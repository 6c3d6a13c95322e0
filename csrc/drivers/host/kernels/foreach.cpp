#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/view.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

template <class T, int kInputs, auto kFormula>
void apply_to(const Arguments& arguments, size_t tensor, Span span) {
  const auto data = [&](int list) {
    const Operand& operand = arguments.operands[list * arguments.scalars.size() + tensor];
    return reinterpret_cast<T*>(operand.data) + span.first;
  };
  const T *const x = data(0), *const y = data(1 % kInputs), *const z = data(2 % kInputs);
  T* const output = data(kInputs);
  const float s = arguments.scalars[tensor].real;
  const auto step = [=](int64_t i, int count) HOST_INLINE {
    const Floats result =
        kFormula(s, load_first(x + i, count), load_first(y + i, count), load_first(z + i, count));
    store_first(output + i, count, result);
  };
  int64_t i = 0;
  for (; i + kWidth <= span.count; i += kWidth) step(i, kWidth);
  if (i < span.count) step(i, span.count - i);
}

// The threads share out the values, whichever tensors they are in.
template <int kInputs, auto kFormula>
void for_all_values(const Arguments& arguments) {
  constexpr int64_t kUnit = 32;  // No two threads write one cache line.
  const size_t tensors = arguments.scalars.size();
  const auto units_of = [&](size_t i) { return ceil_div(arguments.operands[i].sizes[0], kUnit); };
  int64_t units = 0;
  for (size_t i = 0; i < tensors; ++i) units += units_of(i);
  parallel_for(units, 32768 / kUnit, [&](int64_t begin, int64_t end) {
    for (size_t i = 0; i < tensors && end > 0; begin -= units_of(i), end -= units_of(i), ++i) {
      const int64_t first = std::max<int64_t>(begin, 0) * kUnit;
      const Span span = Span{0, arguments.operands[i].sizes[0]}.from(first, end * kUnit - first);
      if (span.count <= 0) continue;
      with_single_or_half(arguments.operands[0].dtype,
                          [&]<class T>(T) { apply_to<T, kInputs, kFormula>(arguments, i, span); });
    }
  });
}

// It is exact at both ends, as torch's is.
Floats interpolate(float s, Floats x, Floats y) {
  return __builtin_fabsf(s) < 0.5f ? x + s * (y - x) : y + (s - 1) * (y - x);
}

#define HOST_FOREACH(name, function, inputs, formula)                                      \
  Floats function##_formula([[maybe_unused]] float s, Floats x, [[maybe_unused]] Floats y, \
                            [[maybe_unused]] Floats z) {                                   \
    return formula;                                                                        \
  }                                                                                        \
  constexpr auto function = for_all_values<inputs, function##_formula>;                    \
  HOST_SINGLE_OR_HALF_KERNEL(name, function)

HOST_FOREACH(MYDEV_FOREACH_ADD, each_add, 1, x + s);
HOST_FOREACH(MYDEV_FOREACH_MUL, each_mul, 1, (x * s));
HOST_FOREACH(MYDEV_FOREACH_DIV, each_div, 1, x / s);
HOST_FOREACH(MYDEV_FOREACH_SQRT, each_sqrt, 1, square_root(x));
HOST_FOREACH(MYDEV_FOREACH_ADD_SCALED, each_add_scaled, 2, x + s * y);
HOST_FOREACH(MYDEV_FOREACH_LERP, each_lerp, 2, interpolate(s, x, y));
HOST_FOREACH(MYDEV_FOREACH_ADDCMUL, each_addcmul, 3, x + s * y * z);
HOST_FOREACH(MYDEV_FOREACH_ADDCDIV, each_addcdiv, 3, x + s * y / z);

}  // namespace
}  // namespace host::MYDEV_ISA
