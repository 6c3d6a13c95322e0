// Kernels for test_package.py, under the names of aten ops.

#include <cmath>
#include <cstring>

#include "kernels.h"

namespace starter {

static void each(const MydevOperand& out, auto value) {
  for (int64_t i = 0; i < count(out); ++i) element<float>(out, i) = value(i);
}

// A string.
static void gelu(const MydevOperand* t, const MydevScalar* s) {
  each(t[1], [&](int64_t i) {
    const float x = element<float>(t[0], i), inner = 0.7978845608f * (x + 0.044715f * x * x * x);
    return x / 2 *
           (1 + (std::strcmp(s[0].text, "tanh") == 0 ? std::tanh(inner)
                                                     : std::erf(x / std::sqrt(2.f))));
  });
}

// Optional numbers, in place: the input is the output too.
static void clamp(const MydevOperand* t, const MydevScalar* s) {
  const float low = s->integer ? (++s)->real : -INFINITY;
  const float high = (++s)->integer ? (++s)->real : INFINITY;
  each(t[1], [&](int64_t i) { return std::fmin(std::fmax(element<float>(t[0], i), low), high); });
}

// Lists, on one dimension.
static void roll(const MydevOperand* t, const MydevScalar* s) {
  each(t[1], [&](int64_t i) {
    return element<float>(t[0], (i - s[1].integer + count(t[0])) % count(t[0]));
  });
}

// A list of tensors, of one dimension.
static void cat(const MydevOperand* t, const MydevScalar* s) {
  for (int64_t k = 0, next = 0; k < s[0].integer; ++k) {
    for (int64_t i = 0; i < count(t[k]); ++i)
      element<float>(t[s[0].integer], next++) = element<float>(t[k], i);
  }
}

// An `out` that the runtime resizes.
static void cosh(const MydevOperand* t, const MydevScalar*) {
  each(t[2], [&](int64_t i) { return std::cosh(element<float>(t[0], i)); });
}

// A key.
static void exponential(const MydevOperand* t, const MydevScalar* s) {
  const double uniform = (element<int64_t>(t[1], 0) + 0.5) / 0x1p63;
  each(t[2], [&](int64_t) { return -std::log(uniform) / s[0].real; });
}

static void relu6(const MydevOperand* t, const MydevScalar*) {
  each(t[1], [&](int64_t i) { return std::fmin(std::fmax(element<float>(t[0], i), 0), 6); });
}

static void wrong(const MydevOperand* t, const MydevScalar*) {
  each(t[1], [](int64_t) { return 0; });
}

STARTER_KERNEL("aten::gelu", MYDEV_FLOAT32, gelu);
STARTER_KERNEL("aten::clamp_", MYDEV_FLOAT32, clamp);
STARTER_KERNEL("aten::roll", MYDEV_FLOAT32, roll);
STARTER_KERNEL("aten::cat", MYDEV_FLOAT32, cat);
STARTER_KERNEL("aten::cosh.out", MYDEV_FLOAT32, cosh);
STARTER_KERNEL("aten::exponential_", MYDEV_FLOAT32, exponential);
STARTER_KERNEL("relu6", MYDEV_FLOAT32, relu6);
STARTER_KERNEL("sinh", MYDEV_FLOAT32, wrong);

}  // namespace starter
