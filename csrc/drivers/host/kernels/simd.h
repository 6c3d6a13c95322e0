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

inline Vec<float> square_root(Vec<float> v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  return from_lanes<float>([&](int i) { return __builtin_sqrtf(v[i]); });
#endif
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

template <class V>
auto total(V v) {
  return fold<std::remove_cvref_t<decltype(v[0])>>(v, [](auto a, auto b) { return a + b; });
}

template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

}  // namespace host::MYDEV_ISA
