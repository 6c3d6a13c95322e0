// Note [A block belongs to a stream]
// A freed block may still have queued work on it. It is safe to hand out at once to its own stream,
// where later work runs later, so each stream has its own free lists. If other streams used the
// block too (record_stream), it waits for an event on each before it goes back.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <set>
#include <vector>

#include "core/capture.h"
#include "memory/segment.h"

namespace mydev {

struct Block;

struct SmallestFirst {
  using is_transparent = void;
  bool operator()(const Block* a, const Block* b) const;
  bool operator()(const Block* block, size_t size) const;
};

using BlockSet = std::set<Block*, SmallestFirst>;

// The free blocks of one pool, stream and size class.
struct FreeList {
  PoolId pool;
  c10::Stream stream;
  bool is_small;
  BlockSet blocks{};
};

// A piece of a segment.
struct Block {
  enum class State { kFree, kAllocated, kAwaitingFree };

  const Segment* segment;
  size_t offset;
  size_t size;
  FreeList* home;
  State state = State::kFree;
  size_t requested = 0;
  uint64_t serial = 0;        // Counts the device's allocations.
  Block* previous = nullptr;  // Neighbours within the segment.
  Block* next = nullptr;
  std::vector<c10::Stream> other_streams{};
  Stack allocated_at{};
  // Its place in `home` while it is there, and otherwise the node for that, so that a cache hit
  // allocates nothing.
  BlockSet::iterator place{};
  BlockSet::node_type node{};
  std::atomic<int> owners = 1;          // See share().
  std::unique_ptr<Segment> stand_in{};  // See Note [Sharing between processes].

  char* address() const { return segment->address + offset; }
  bool is_split() const { return previous != nullptr || next != nullptr; }
};

inline bool SmallestFirst::operator()(const Block* block, size_t size) const {
  return block->size < size;
}

inline bool SmallestFirst::operator()(const Block* a, const Block* b) const {
  if (a->size != b->size) return a->size < b->size;
  // Not by address, so that a program has the same figures in each run.
  return std::pair(a->segment->serial, a->offset) < std::pair(b->segment->serial, b->offset);
}

}  // namespace mydev
