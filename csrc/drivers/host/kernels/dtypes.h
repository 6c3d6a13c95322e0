// The floating-point dtypes, and moving vectors between them and the type that sums are kept in.
#pragma once

#include "drivers/host/kernel_table.h"
#include "drivers/host/kernels/simd.h"

namespace host::MYDEV_ISA {

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body with a value of the dtype's type.
template <class Body>
[[gnu::always_inline]] inline decltype(auto) with_type(MydevDtype dtype, Body body) {
  if (dtype == MYDEV_FLOAT32) return body(float{});
  if (dtype == MYDEV_FLOAT64) return body(double{});
  if (dtype == MYDEV_FLOAT16) return body(Half{});
  return body(BFloat16{});
}

// The same, for a dtype that is summed in float32.
template <class Body>
[[gnu::always_inline]] inline decltype(auto) with_single_or_half(MydevDtype dtype, Body body) {
  if (dtype == MYDEV_FLOAT32) return body(float{});
  if (dtype == MYDEV_FLOAT16) return body(Half{});
  return body(BFloat16{});
}

using Words = Vec<uint32_t>;
using Shorts = VectorOf<uint16_t, kVectorBytes / 2>::type;

inline Vec<float> widen(Shorts bits, BFloat16) {
  // The compiler would convert each half of the vector by itself.
#if defined(__AVX512F__)
  const auto words = Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
  const auto words = Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  const auto words = __builtin_convertvector(bits, Words);
#endif
  return std::bit_cast<Vec<float>>(words << 16);
}

inline Shorts narrow(Vec<float> v, BFloat16) {
  const auto bits = std::bit_cast<Words>(v);
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Words words = v == v ? nearest_even : splat(0x7fc0u);
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                 _mm256_extracti128_si256(__m256i(words), 1)));
#else
  return __builtin_convertvector(words, Shorts);
#endif
}

inline Vec<float> widen(Shorts bits, Half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, std::bit_cast<__m256i>(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(std::bit_cast<__m128i>(bits));
#else
  const Words words = __builtin_convertvector(bits, Words);
  const Words shifted = (words & 0x7fff) << 13;
  // Multiplying moves the exponent to float's bias, and normalises a denormal on the way.
  const auto finite = std::bit_cast<Words>(std::bit_cast<Vec<float>>(shifted) * 0x1p112f);
  const Words magnitude = (words & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
  return std::bit_cast<Vec<float>>(magnitude | (words & 0x8000) << 16);
#endif
}

inline Shorts narrow(Vec<float> v, Half) {
#if defined(__AVX512F__)
  return std::bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return std::bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words sign = std::bit_cast<Words>(v) >> 16 & 0x8000;
  const Words bits = std::bit_cast<Words>(v) & 0x7fffffff;
  const auto magnitude = std::bit_cast<Vec<float>>(bits);
  const Words normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Near 0.5 a float's last bit is worth 2^-24, as a half's smallest denormal is.
  const Words denormal = std::bit_cast<Words>(magnitude + 0.5f) & 0xffff;
  Words half = magnitude < 0x1p-14f ? denormal : normal;
  half = magnitude >= 65520.f ? splat(0x7c00u) : half;
  half = v == v ? half : splat(0x7e00u);
  return __builtin_convertvector(half | sign, Shorts);
#endif
}

// Reads kLanes<A> adjacent values.
template <class A, class T>
[[gnu::always_inline]] inline Vec<A> load_vector(const T* from) {
  if constexpr (std::is_floating_point_v<T>) {
    typename VectorOf<T, kLanes<A> * sizeof(T)>::type values;
    std::memcpy(&values, from, sizeof(values));
    return __builtin_convertvector(values, Vec<A>);
  } else {
    Shorts bits{};
    std::memcpy(&bits, from, kLanes<A> * sizeof(T));
    const Vec<float> floats = widen(bits, T{});
    return load_vector<A>(reinterpret_cast<const float*>(&floats));
  }
}

template <class A, class T>
[[gnu::always_inline]] inline void store_vector(T* to, Vec<A> v) {
  if constexpr (std::is_floating_point_v<T>) {
    using Narrowed = typename VectorOf<T, kLanes<A> * sizeof(T)>::type;
    const Narrowed values = __builtin_convertvector(v, Narrowed);
    std::memcpy(to, &values, sizeof(values));
  } else {
    Vec<float> floats{};
    store_vector<A>(reinterpret_cast<float*>(&floats), v);
    const Shorts bits = narrow(floats, T{});
    std::memcpy(to, &bits, kLanes<A> * sizeof(T));
  }
}

template <class A, class T>
A load_scalar(const T* from) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<A>(*from);
  } else {
    return widen(Shorts{static_cast<uint16_t>(*from)}, T{})[0];
  }
}

template <class A, class T>
void store_scalar(T* to, A value) {
  if constexpr (std::is_floating_point_v<T>) {
    *to = static_cast<T>(value);
  } else {
    *to = T{narrow(Vec<float>{static_cast<float>(value)}, T{})[0]};
  }
}

// Lane i is value(i), which is a T.
template <class A, class T, class Value>
[[gnu::always_inline]] inline Vec<A> gather(const Value& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return from_lanes<A>(value);
  } else {
    const auto bits = from_lanes<uint16_t, kLanes<A>>(value);
    return load_vector<A>(reinterpret_cast<const T*>(&bits));
  }
}

// For the end of a run, where the values past `count` may not be touched. Their lanes are 0.
template <class T, class A = Accumulator<T>>
[[gnu::always_inline]] inline Vec<A> load_first(const T* from, int count) {
  if (count == kLanes<A>) return load_vector<A>(from);
  T values[kLanes<A>] = {};
  std::memcpy(values, from, count * sizeof(T));
  return load_vector<A>(values);
}

template <class T, class A = Accumulator<T>>
[[gnu::always_inline]] inline void store_first(T* to, int count, Vec<A> v) {
  if (count == kLanes<A>) return store_vector<A>(to, v);
  T values[kLanes<A>];
  store_vector<A>(values, v);
  std::memcpy(to, values, count * sizeof(T));
}

}  // namespace host::MYDEV_ISA

// Adds function<T> to the kernel table under `name`, for each floating-point dtype.
#define HOST_FLOAT_KERNEL(name, function, ...)                                             \
  constexpr MydevKernelImpl function##_kernels[] = {                                       \
      {InstructionSet::MYDEV_ISA, name, MYDEV_FLOAT32, function<float>, __VA_ARGS__},      \
      {InstructionSet::MYDEV_ISA, name, MYDEV_FLOAT64, function<double>, __VA_ARGS__},     \
      {InstructionSet::MYDEV_ISA, name, MYDEV_FLOAT16, function<Half>, __VA_ARGS__},       \
      {InstructionSet::MYDEV_ISA, name, MYDEV_BFLOAT16, function<BFloat16>, __VA_ARGS__}}; \
  [[maybe_unused]] const bool function##_added = add_kernels(function##_kernels, 4)

// Adds a kernel for each dtype that is summed in float32. The rest name its members.
#define HOST_SINGLE_OR_HALF_KERNEL(id, ...)                                                  \
  constexpr MydevKernelImpl id##_kernels[] = {{.instruction_set = InstructionSet::MYDEV_ISA, \
                                               .name = id,                                   \
                                               .dtype = MYDEV_FLOAT32,                       \
                                               __VA_ARGS__},                                 \
                                              {.instruction_set = InstructionSet::MYDEV_ISA, \
                                               .name = id,                                   \
                                               .dtype = MYDEV_FLOAT16,                       \
                                               __VA_ARGS__},                                 \
                                              {.instruction_set = InstructionSet::MYDEV_ISA, \
                                               .name = id,                                   \
                                               .dtype = MYDEV_BFLOAT16,                      \
                                               __VA_ARGS__}};                                \
  [[maybe_unused]] const bool id##_added = add_kernels(id##_kernels, 3)
