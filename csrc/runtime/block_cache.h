// One device's cache of memory: it cuts segments into blocks, and merges them again.
//
// Note [A block belongs to a stream]
// A freed block may still have queued work on it. It is safe to hand out at once to its own stream,
// where later work runs later, so each stream has its own free lists. If other streams used the
// block too (record_stream), it waits for an event on each before it goes back.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "runtime/event.h"
#include "runtime/segment.h"

namespace mydev {

struct Block;

struct SmallestFirst {
  bool operator()(const Block* a, const Block* b) const;
};

// The free blocks of one stream and one size class.
struct FreeList {
  c10::Stream stream;
  bool is_small;
  std::set<Block*, SmallestFirst> blocks{};
};

struct Block {
  enum class State { kFree, kAllocated, kAwaitingStreams };

  const Segment* segment;
  size_t offset;
  size_t size;
  FreeList* home;
  State state = State::kFree;
  size_t requested = 0;
  Block* previous = nullptr;  // Neighbours within the segment.
  Block* next = nullptr;
  std::vector<c10::Stream> other_streams{};

  char* address() const { return segment->address + offset; }
  bool is_split() const { return previous != nullptr || next != nullptr; }
};

class BlockCache {
 public:
  static BlockCache& of(c10::DeviceIndex device);

  // Throws c10::OutOfMemoryError. `size` is not 0.
  Block* allocate(c10::Stream stream, size_t size);
  void free(Block* block);
  void record_stream(Block* block, c10::Stream stream);
  // Gives every segment that holds no tensor back to the driver.
  void release_unused();

  c10::CachingDeviceAllocator::DeviceStats stats();
  void reset_accumulated_stats();
  void reset_peak_stats();

 private:
  explicit BlockCache(c10::DeviceIndex device);

  FreeList& free_list(c10::Stream stream, bool is_small);
  Block* take_best_fit(FreeList& list, size_t size);
  Block* grow(FreeList& list, size_t size, size_t requested);
  Block* add_segment(FreeList& list, size_t size);
  void release_segments(size_t smaller_than);
  void recycle(Block* block);
  void recycle_finished(bool wait);
  void insert_free(Block* block);
  void erase_free(Block* block);
  void report_to_profiler(const Block* block, int64_t change) const;
  [[noreturn]] void throw_out_of_memory(size_t requested);

  const c10::DeviceIndex device_;
  std::mutex mutex_;
  std::map<std::pair<c10::StreamId, bool>, FreeList> free_lists_;
  // Each segment's first block, which merging never deletes, leads to all its others.
  std::map<Block*, std::unique_ptr<Segment>> segments_;
  std::vector<std::pair<Block*, std::vector<Event>>> awaiting_streams_;
  size_t limit_;
  size_t most_ever_active_ = 0;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

}  // namespace mydev
