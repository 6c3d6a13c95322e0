// The sizes by which the cache cuts memory. They are CUDA's, so that a program's figures here
// foretell those on a GPU, and for a named card PYTORCH_ALLOC_CONF changes them as it does there.
#pragma once

#include <cstddef>
#include <limits>

namespace mydev {

constexpr size_t kBlockUnit = 512;
constexpr size_t kLargestSmallBlock = 1 << 20;
constexpr size_t kSegmentUnit = 2 << 20;

inline size_t round_up(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

struct Policy {
  static Policy for_request(size_t requested);

  size_t size;                       // Of the block.
  size_t shared_segment = 20 << 20;  // For large blocks of under 10 MiB.
  // A free block from this size on is not split, and serves only a request that nearly fills it.
  size_t unsplit = std::numeric_limits<size_t>::max();
  size_t most_unsplit_waste = 0;
  bool expands = false;  // See Note [Expandable segments].
};

}  // namespace mydev
