// Vectors as wide as the instruction set that the including file is compiled for.
//
// Note [One source, three instruction sets]
// The build compiles each file of this folder once a set, with MYDEV_ISA naming it. All code here
// lives in a namespace of that name, so the linker never mistakes one set's function for
// another's. For the templates that the sets share (std::vector, say) it keeps the first copy that
// it meets, which is why the build links the portable objects first.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// For lambdas in hot loops, which must not be left as calls.
#define HOST_INLINE __attribute__((always_inline))

namespace host::MYDEV_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class A>
using Vec = typename VectorOf<A>::type;
template <class A>
using IntegerLike = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);

template <class A>
Vec<A> splat(A value) {
  return value - Vec<A>{};
}

// Lane i is value(i). Going through an array would stall the load behind the stores.
template <class A, int kCount = kLanes<A>, class Value>
[[gnu::always_inline]] inline auto from_lanes(const Value& value) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) HOST_INLINE {
    return typename VectorOf<A, kCount * sizeof(A)>::type{static_cast<A>(value(kLane))...};
  }(std::make_integer_sequence<int, kCount>());
}

// Replaces the lanes from `count` on.
template <class A>
[[gnu::always_inline]] inline Vec<A> first_lanes(Vec<A> v, int count, A rest) {
  if (count == kLanes<A>) return v;
  const auto lane = from_lanes<IntegerLike<A>>([](int i) { return i; });
  return lane < count ? v : splat(rest);
}

template <class V>
V maximum(V a, V b) {
  return a > b ? a : b;
}

// Combines the lanes of v, by halves.
template <class A, class V, class Combine>
A fold(V v, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(A)) {
    return combine(A{v[0]}, A{v[1]});
  } else {
    typename VectorOf<A, sizeof(V) / 2>::type halves[2];
    std::memcpy(halves, &v, sizeof(v));
    return fold<A>(combine(halves[0], halves[1]), combine);
  }
}

template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

template <class A>
[[gnu::always_inline]] constexpr A inverse_factorial(int n) {
  double factorial = 1;
#pragma GCC unroll 16
  for (int k = 2; k <= n; ++k) factorial *= k;
  return static_cast<A>(1 / factorial);
}

// e^x for x <= 0, to about an ulp. NaN stays NaN, and what would be denormal becomes 0.
// It is one long chain of dependent operations, so several vectors take each stage together.
template <class A, int kCount>
[[gnu::always_inline]] inline void exp_nonpositive(Vec<A> (&x)[kCount]) {
  constexpr bool kSingle = std::is_same_v<A, float>;
  constexpr int kMantissaBits = std::numeric_limits<A>::digits - 1;
  constexpr int kDegree = kSingle ? 7 : 13;
  constexpr A kLowest = kSingle ? -86.5 : -707.0;
  // ln 2 in two parts; the first is short enough that n times it is exact.
  constexpr A kLn2High = kSingle ? 0.693359375 : 0.6931471803691238;
  constexpr A kLn2Low = kSingle ? -2.1219444005469057e-4 : 1.9082149292705877e-10;
  // Adding this rounds to an integer, and leaves the integer, as an exponent, in the lowest bits.
  constexpr A kRound =
      A{1.5} * (int64_t{1} << kMantissaBits) + (std::numeric_limits<A>::max_exponent - 1);

  // e^x = 2^n * e^r, where |r| <= ln 2 / 2 is small enough for a Taylor series.
  using Bits = Vec<std::make_unsigned_t<IntegerLike<A>>>;
  Vec<A> r[kCount], series[kCount];
  unrolled<kCount>([&](int i) HOST_INLINE {
    const Vec<A> clamped = maximum(splat(kLowest), x[i]);
    const Vec<A> rounded = clamped * A(1.4426950408889634) + kRound, n = rounded - kRound;
    r[i] = clamped - n * kLn2High - n * kLn2Low;
    const auto power = std::bit_cast<Vec<A>>(std::bit_cast<Bits>(rounded) << kMantissaBits);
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
