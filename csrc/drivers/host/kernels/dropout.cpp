#include <algorithm>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/dtypes.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

// The kernels work on groups of this many values, which is a whole number of any set's vectors.
constexpr int kGroup = 32;

// Calls body(index of the first value, count) for each group.
template <class Body>
void for_each_group(int64_t size, const Body& body) {
  parallel_for((size + kGroup - 1) / kGroup, 512, [&](int64_t begin, int64_t end) {
    const int64_t whole = std::min(end, size / kGroup);
    for (int64_t group = begin; group < whole; ++group) body(group * kGroup, kGroup);
    if (whole < end) body(whole * kGroup, size % kGroup);
  });
}

// Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It turns a counter into
// random bits, so each value's bits are the same whatever thread or lane computes them.
[[gnu::always_inline]] inline void threefry(Words& x, Words& y, uint64_t key) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t low = key, high = key >> 32, keys[] = {low, high, low ^ high ^ 0x1bd11bda};
  x += keys[0];
  y += keys[1];
#pragma GCC unroll 20
  for (uint32_t round = 0; round < 20; ++round) {
    x += y;
    y = (y << kRotations[round % 8] | y >> (32 - kRotations[round % 8])) ^ x;
    if (round % 4 != 3) continue;
    const uint32_t turn = round / 4 + 1;
    x += keys[turn % 3];
    y += keys[(turn + 1) % 3] + turn;
  }
}

void random_mask(const Arguments& arguments) {
  const uint64_t key = *reinterpret_cast<const uint64_t*>(arguments.operands[0].data);
  char* const mask = arguments.operands[1].data;
  const auto threshold = static_cast<uint32_t>(arguments.scalars[0].real * 0x1p32);
  const Words lanes = from_lanes<uint32_t>([](int i) { return i; });

  const auto fill_group = [=](int64_t first, int count) HOST_INLINE {
    uint32_t bits[kGroup];
#pragma GCC unroll 4
    for (int i = 0; i < kGroup / 2; i += kLanes<uint32_t>) {
      const uint64_t counter = first / 2 + i;
      Words x = lanes + static_cast<uint32_t>(counter), y = splat<uint32_t>(counter >> 32);
      threefry(x, y, key);
      std::memcpy(bits + i, &x, sizeof(x));
      std::memcpy(bits + kGroup / 2 + i, &y, sizeof(y));
    }
    uint8_t kept[kGroup];
    for (int i = 0; i < kGroup; ++i) kept[i] = bits[i] >= threshold;
    std::memcpy(mask + first, kept, count);
  };
  for_each_group(arguments.operands[1].sizes[0], fill_group);
}

template <class T, class A = Accumulator<T>>
void masked_scale(const Arguments& arguments) {
  const auto* const input = reinterpret_cast<const T*>(arguments.operands[0].data);
  const char* const mask = arguments.operands[1].data;
  auto* const output = reinterpret_cast<T*>(arguments.operands[2].data);
  const auto scale = static_cast<A>(arguments.scalars[0].real);

  const auto scale_group = [=](int64_t first, int count) HOST_INLINE {
    uint8_t kept[kGroup] = {};
    A factors[kGroup];
    std::memcpy(kept, mask + first, count);
    for (int i = 0; i < kGroup; ++i) factors[i] = static_cast<int32_t>(kept[i]) * scale;
    int i = 0;
    for (; i + kLanes<A> <= count; i += kLanes<A>) {
      const Vec<A> values = load_vector<A>(input + first + i);
      store_vector<A>(output + first + i, values * load_vector<A>(factors + i));
    }
    for (; i < count; ++i) {
      store_scalar(output + first + i, load_scalar<A>(input + first + i) * factors[i]);
    }
  };
  for_each_group(arguments.operands[0].sizes[0], scale_group);
}

constexpr MydevKernelImpl kRandomMask = {InstructionSet::MYDEV_ISA, MYDEV_RANDOM_MASK, MYDEV_INT64,
                                         random_mask};
[[maybe_unused]] const bool added = add_kernels(&kRandomMask, 1);
HOST_FLOAT_KERNEL(MYDEV_MASKED_SCALE, masked_scale);

}  // namespace
}  // namespace host::MYDEV_ISA
