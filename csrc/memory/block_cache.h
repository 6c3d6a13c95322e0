// One device's cache of memory: it cuts segments into blocks, and merges them again.
#pragma once

#include <map>
#include <mutex>

#include "core/event.h"
#include "memory/policy.h"
#include "memory/retired_segments.h"
#include "memory/stats.h"

namespace mydev {

class BlockCache {
 public:
  static BlockCache& of(c10::DeviceIndex device);
  // One apart from the device's own. It may reserve all of the capacity but `kept_back`.
  BlockCache(c10::DeviceIndex device, size_t capacity, size_t kept_back);

  // Throws c10::OutOfMemoryError. `size` is not 0.
  Block* allocate(PoolId pool, c10::Stream stream, size_t size);
  void free(Block* block);
  void record_stream(Block* block, c10::Stream stream);
  // Gives every segment that holds no tensor back to the driver.
  void release_unused();

  // The share of the device's capacity that the cache may reserve.
  double fraction();
  void set_fraction(double fraction);

  // From hold() to the matching unhold(), blocks that are older than the hold are not reused.
  // Returns the serial of the newest of them.
  uint64_t hold();
  void unhold();

  // The block that holds an address, or null. It may be used only while something owns it.
  Block* block_at(const void* address);

  // The bytes that were asked for, and the stream, if the address is among those of a live block.
  std::optional<std::pair<Range, c10::Stream>> allocation_at(const void* address);

  // Peaks of allocated bytes that the program's own reset_peak_memory_stats() leaves alone.
  struct HighWater {
    size_t ever = 0, since_restart = 0;
  };
  HighWater high_water(bool restart);

  // Where it would run out of memory, a dry run goes on. This is the most that it has reserved past
  // its limit.
  size_t overdraft();
  // What it may reserve.
  size_t allowance();

  // Calls use(stats) under the lock. It must not allocate on the device, nor take the GIL.
  template <class Use>
  auto with_stats(const Use& use) {
    const std::lock_guard lock(mutex_);
    settle();
    return use(stats_);
  }

  struct Snapshot {
    std::vector<c10::CachingDeviceAllocator::SegmentInfo> segments;
    std::deque<HistoryEntry> history;
  };
  Snapshot snapshot();

 private:
  struct Owned {
    std::unique_ptr<Segment> segment;
    Block* first;  // Merging never deletes it, and it leads to all the others.
  };

  size_t limit() const { return std::min<size_t>(fraction_ * capacity_, capacity_ - kept_back_); }
  Block* find_block(const void* address);
  FreeList& free_list(PoolId pool, c10::Stream stream, bool is_small);
  bool last_freed_is_best_fit(c10::Stream stream, size_t requested) const;
  Block* cut(PoolId pool, c10::Stream stream, size_t requested, const Stack& stack);
  Block* take_best_fit(FreeList& list, const Policy& policy, bool spares_large);
  Block* grow(FreeList& list, const Policy& policy, const Stack& stack);
  bool may_reserve(size_t more, bool is_last_try);
  Block* add_segment(FreeList& list, size_t size, const Stack& stack, bool is_last_try = false);
  Block* adopt(FreeList& list, std::unique_ptr<Segment> segment);
  // These three are in expandable.cpp.
  Block* expand(FreeList& list, const Policy& policy, const Stack& stack);
  bool driver_has_room(size_t size);
  void release_pages(Block* first);
  void release_segments(c10::function_ref<bool(const Segment&)> may_go);
  void retire(Block* block, const Stack& stack);
  void recycle(Block* block, const Stack& stack);
  void complete_free(Block* block, const Stack& stack);
  void merge_and_list(Block* block);
  void settle();
  void recycle_finished(bool wait);
  Block* split(Block* block, size_t size);
  void absorb_next(Block* block);
  void insert_free(Block* block);
  void erase_free(Block* block);
  [[noreturn]] void throw_out_of_memory(const FreeList& list, size_t requested, const Stack& stack);

  const c10::DeviceIndex device_;
  const size_t capacity_, kept_back_;
  std::mutex mutex_;
  double fraction_ = 1;
  std::map<std::tuple<PoolId, c10::StreamId, bool>, FreeList> free_lists_;
  std::map<const char*, Owned, std::greater<>> segments_;  // By address.
  std::vector<std::pair<Block*, std::vector<Event>>> awaiting_streams_;
  RetiredSegments retired_;
  std::string refusal_;  // What the driver said, if it refused the last segment.
  // A small temporary is often followed by another of its size, and merging it only to cut it
  // again would be much of a small op's cost. All else that needs free blocks calls settle() first.
  Block* last_freed_ = nullptr;
  Block* spare_ = nullptr;  // The first of a chain of unused Block objects.
  uint64_t last_serial_ = 0;
  int holds_ = 0;
  uint64_t held_up_to_ = 0;
  std::vector<Block*> held_;
  size_t most_ever_active_ = 0;
  size_t overdraft_ = 0;
  HighWater high_water_;
  Stats stats_;
};

}  // namespace mydev
