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
Floats interpolate(float s, Floats x, Floats y) {
  return __builtin_fabsf(s) < 0.5f ? x + s * (y - x) : y + (s - 1) * (y - x);
}

#define HOST_FOREACH(name, id, inputs, formula)                                      \
  Floats id##_formula([[maybe_unused]] float s, Floats x, [[maybe_unused]] Floats y, \
                      [[maybe_unused]] Floats z) {                                   \
    return formula;                                                                  \
  }                                                                                  \
  constexpr std::nullptr_t id = nullptr;                                             \
  HOST_SINGLE_OR_HALF_KERNEL(name, id, nullptr, false, apply_formula<inputs, id##_formula>)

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
