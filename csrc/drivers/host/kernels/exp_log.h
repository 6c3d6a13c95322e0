// The exponential and the logarithm of vectors, on the ranges that a softmax needs.
#pragma once

#include <array>
#include <numbers>

#include "drivers/host/kernels/simd.h"

namespace host::MYDEV_ISA {

template <class A>
[[gnu::always_inline]] constexpr A inverse_factorial(int n) {
  double factorial = 1;
#pragma GCC unroll 16
  for (int k = 2; k <= n; ++k) factorial *= k;
  return static_cast<A>(1 / factorial);
}

// The exponential splits each doubling into this many steps, which shortens its series. Their table
// is one register, so it needs an instruction that picks lanes.
template <class A>
constexpr unsigned kSteps = std::is_same_v<A, float> && kVectorBytes > 16 ? kLanes<A> : 1;

// 2^n for a multiple n of 1 / kSteps. The lowest bits of `bits` hold n, biased as an exponent is,
// in fixed point.
template <class A, class Bits>
[[gnu::always_inline]] inline Vec<A> power_of_two(Bits bits) {
  constexpr int kShift = std::numeric_limits<A>::digits - std::bit_width(kSteps<A>);
  Bits power = bits << kShift;
#ifdef __AVX2__
  if constexpr (kSteps<A> > 1) {
    // The shift leaves i / kSteps as the fraction, where 2^(i / kSteps) - 1 belongs.
    static constexpr auto kCorrections = [] {
      std::array<uint32_t, kSteps<A>> table{};
      for (unsigned i = 0; i < kSteps<A>; ++i) {
        double root = 1;
        for (int k = 20; k > 0; --k) root = 1 + root * (std::numbers::ln2 * i / kSteps<A>) / k;
        table[i] = std::bit_cast<uint32_t>(A(root)) - std::bit_cast<uint32_t>(1 + A(i) / kSteps<A>);
      }
      return table;
    }();
#ifdef __AVX512F__
    power += Bits(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(bits),
                                                 std::bit_cast<__m512i>(kCorrections)));
#else
    power += Bits(_mm256_permutevar8x32_epi32(std::bit_cast<__m256i>(kCorrections), __m256i(bits)));
#endif
  }
#endif
  return std::bit_cast<Vec<A>>(power);
}

// e^x for x <= 0, within 1.5 epsilon. NaN stays NaN, and what would be denormal becomes 0.
// It is one long chain of dependent operations, so several vectors take each stage together.
template <class A, int kCount>
[[gnu::always_inline]] inline void exp_nonpositive(Vec<A> (&x)[kCount]) {
  constexpr bool kSingle = std::is_same_v<A, float>;
  constexpr int kMantissaBits = std::numeric_limits<A>::digits - 1;
  constexpr int kDegree = kSteps<A> == 16 ? 3 : kSteps<A> == 8 ? 4 : kSingle ? 7 : 13;
  constexpr A kLowest = kSingle ? -86.5 : -707.0;
  // ln 2 in two parts; the first is short enough that n times it is exact.
  constexpr A kLn2High = kSingle ? 0.693359375 : 0.6931471803691238;
  constexpr A kLn2Low = kSingle ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
  // Adding this rounds to a multiple of 1 / kSteps, and leaves that, as an exponent, in the lowest
  // bits.
  constexpr A kRound = A{1.5} * (int64_t{1} << kMantissaBits) / kSteps<A> +
                       (std::numeric_limits<A>::max_exponent - 1);

  // e^x = 2^n * e^r, where |r| <= ln 2 / 2 / kSteps is small enough for a Taylor series.
  using Bits = Vec<std::make_unsigned_t<IntegerLike<A>>>;
  Vec<A> r[kCount], series[kCount];
  unrolled<kCount>([&](int i) HOST_INLINE {
    const Vec<A> clamped = maximum(splat(kLowest), x[i]);
    const Vec<A> rounded = clamped * A(1.4426950408889634) + kRound, n = rounded - kRound;
    r[i] = clamped - n * kLn2High - n * kLn2Low;
    const Vec<A> power = power_of_two<A>(std::bit_cast<Bits>(rounded));
    x[i] = x[i] < kLowest ? Vec<A>{} : power;
    series[i] = splat(inverse_factorial<A>(kDegree));
  });
#pragma GCC unroll 16
  for (int k = kDegree - 1; k >= 0; --k) {
    unrolled<kCount>([&](int i)
                         HOST_INLINE { series[i] = series[i] * r[i] + inverse_factorial<A>(k); });
  }
  unrolled<kCount>([&](int i) HOST_INLINE { x[i] *= series[i]; });
}

// ln x for a finite x >= 1, to about an ulp. NaN stays NaN.
template <class A>
Vec<A> log_from_one(Vec<A> x) {
  using Bits = Vec<IntegerLike<A>>;
  constexpr int kMantissaBits = std::numeric_limits<A>::digits - 1;
  constexpr int kLastOdd = std::is_same_v<A, float> ? 9 : 21;
  // x = 2^n * m with m from sqrt(1/2) to sqrt(2), and ln m = 2 atanh(s) for a small s.
  const Bits bits = std::bit_cast<Bits>(x);
  const Bits n = (bits - std::bit_cast<IntegerLike<A>>(A(0.7071067811865476))) >> kMantissaBits;
  const auto m = std::bit_cast<Vec<A>>(bits - (n << kMantissaBits));
  const Vec<A> s = (m - 1) / (m + 1), square = s * s;
  Vec<A> series{};
#pragma GCC unroll 16
  for (int k = kLastOdd; k >= 3; k -= 2) series = (series + A{2} / k) * square;
  const Vec<A> whole = __builtin_convertvector(n, Vec<A>) * A(0.6931471805599453);
  return x == x ? whole + (s * series + 2 * s) : x;
}

}  // namespace host::MYDEV_ISA
