// Random numbers: one work-item per element, which hashes the key and its own number.

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

// SplitMix64 (Steele, Lea and Flood, 2014), whose state is a counter.
const std::string kDraws = R"(
ulong scramble(ulong x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}
#define BITS(number) scramble(scramble(AT(key, 0)) + ((ulong)(number) + 1) * 0x9e3779b97f4a7c15)
// From 0 to under 1.
#define DIGITS (sizeof(T) == 8 ? 53 : 24)
#define FRACTION(number) ((T)(BITS(number) >> (64 - DIGITS)) / (T)(1L << DIGITS))
)";

const std::string kUniform = kDraws + R"(
KERNEL(IN(long, key), OUT(T, out), long count, T low, T high) {
  EACH(count);
#if IS_FLOAT
  const T x = low + FRACTION(i) * (high - low);
  AT(out, i) = x < high ? x : low;  // It may have been rounded up.
#else
  AT(out, i) = low + mul_hi(BITS(i), (ulong)high - low);
#endif
}
)";

// Box and Muller's transform.
const std::string kNormal = kDraws + R"(
KERNEL(IN(long, key), OUT(T, out), long count, T mean, T std) {
  EACH(count);
  AT(out, i) = mean + std * sqrt(-2 * log(1 - FRACTION(2 * i))) * cospi(2 * FRACTION(2 * i + 1));
}
)";

const std::string kMask = kDraws + R"(
KERNEL(IN(long, key), OUT(uchar, out), long count, ulong threshold) {
  EACH(count);
  AT(out, i) = BITS(i) >> 1 >= threshold;
}
)";

void draw(const Call& call, const std::string& source, std::vector<Argument> scalars) {
  const int64_t count = call.operands[1].count();
  scalars.insert(scalars.begin(), {call.operands[0], call.operands[1], count});
  call.run(source, groups_for(count), scalars);
}

const Offer kRandom[] = {
    {MYDEV_UNIFORM, kFloats,
     [](Call& call) { draw(call, kUniform, {call.real(0), call.real(1)}); }},
    {MYDEV_UNIFORM, kLong,
     [](Call& call) { draw(call, kUniform, {call.integer(0), call.integer(1)}); }},
    {MYDEV_NORMAL, kFloats, [](Call& call) { draw(call, kNormal, {call.real(0), call.real(1)}); }},
    {MYDEV_RANDOM_MASK, kLong,
     [](Call& call) { draw(call, kMask, {static_cast<int64_t>(call.scalars[0].real * 0x1p63)}); }},
};

}  // namespace
}  // namespace opencl
