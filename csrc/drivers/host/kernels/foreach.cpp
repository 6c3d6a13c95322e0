#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/view.h"

namespace host::MYDEV_ISA {
namespace {

template <class T, int kInputs, auto kFormula>
void apply_to_part(const Arguments& arguments, size_t tensor, int64_t first, int64_t count) {
  const auto data = [&](int list) {
    const Operand& operand = arguments.operands[list * arguments.scalars.size() + tensor];
    return reinterpret_cast<T*>(operand.data) + first;
  };
  const T *const x = data(0), *const y = data(1 % kInputs), *const z = data(2 % kInputs);
  T* const output = data(kInputs);
  const float s = arguments.scalars[tensor].real;
  const auto step = [=](int64_t i, int lanes) HOST_INLINE {
    __builtin_prefetch(y + i + count);  // The next part.
    __builtin_prefetch(output + i + count, 1);
    const Floats result =
        kFormula(s, load_first(x + i, lanes), load_first(y + i, lanes), load_first(z + i, lanes));
    store_first(output + i, lanes, result);
  };
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) step(i, kWidth);
  if (i < count) step(i, count - i);
}

template <int kInputs, auto kFormula>
void apply_formula(const Arguments& arguments, size_t tensor, int64_t first, int64_t count) {
  with_single_or_half(arguments.operands[0].dtype, [&]<class T>(T) {
    apply_to_part<T, kInputs, kFormula>(arguments, tensor, first, count);
  });
}

// It is exact at both ends, as torch's is.
Floats interpolate(float s, Floats x, Floats y, Floats) {
  return __builtin_fabsf(s) < 0.5f ? x + s * (y - x) : y + (s - 1) * (y - x);
}

Floats plus(float s, Floats x, Floats, Floats) {
  return x + s;
}
Floats times(float s, Floats x, Floats, Floats) {
  return x * s;
}
Floats over(float s, Floats x, Floats, Floats) {
  return x / s;
}
Floats root(float, Floats x, Floats, Floats) {
  return square_root(x);
}
Floats plus_scaled(float s, Floats x, Floats y, Floats) {
  return x + s * y;
}
Floats plus_product(float s, Floats x, Floats y, Floats z) {
  return x + s * y * z;
}
Floats plus_quotient(float s, Floats x, Floats y, Floats z) {
  return x + s * y / z;
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_ADD, .run_part = apply_formula<1, plus>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_MUL, .run_part = apply_formula<1, times>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_DIV, .run_part = apply_formula<1, over>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_SQRT, .run_part = apply_formula<1, root>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_ADD_SCALED, .run_part = apply_formula<2, plus_scaled>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_LERP, .run_part = apply_formula<2, interpolate>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_ADDCMUL, .run_part = apply_formula<3, plus_product>);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_FOREACH_ADDCDIV, .run_part = apply_formula<3, plus_quotient>);

}  // namespace
}  // namespace host::MYDEV_ISA
