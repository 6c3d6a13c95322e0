// The books of one device's cache: statistics, the history, and reports to the profiler.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <deque>

#include "runtime/block.h"

namespace mydev {

struct HistoryEntry {
  const char* action;  // As in CUDA's snapshots: "alloc", "free_requested", "segment_alloc", ...
  const void* address;
  size_t size;
  c10::StreamId stream;
  PoolId pool;
  size_t device_free;
  int64_t microseconds;
  Stack stack;
};

// Null where no stacks are wanted. They may take the GIL, so no lock is held when they are called.
inline std::atomic<Stack (*)()> stack_of_allocation = nullptr;
inline std::atomic<Stack (*)()> stack_of_free = nullptr;

// The cache calls all of these under its lock.
class Ledger {
 public:
  explicit Ledger(c10::DeviceIndex device);

  void allocated(const Block& block);
  void free_requested(const Block& block, const Stack& stack);
  void free_completed(const Block& block, const Stack& stack);
  void listed(const Block& block);  // In a free list.
  void unlisted(const Block& block);
  void segment_added(const Block& whole, const Stack& stack);
  void segment_released(const Block& whole);
  void retried() { ++stats_.num_alloc_retries; }
  void out_of_memory(const FreeList& list, size_t requested, const Stack& stack);

  size_t allocated_bytes() const { return stats_.allocated_bytes[0].current; }
  size_t active_bytes() const { return stats_.active_bytes[0].current; }
  size_t reserved_bytes() const { return stats_.reserved_bytes[0].current; }

  const c10::CachingDeviceAllocator::DeviceStats& stats() const { return stats_; }
  void reset_accumulated();
  void reset_peaks();

  // Keeps the last `length` entries from now on. 0 stops and forgets.
  void keep_history(size_t length);
  const std::deque<HistoryEntry>& history() const { return history_; }

 private:
  void note(const char* action, const FreeList& list, const void* address, size_t size,
            const Stack& stack);

  const c10::Device device_;
  c10::CachingDeviceAllocator::DeviceStats stats_;
  size_t history_length_ = 0;
  std::deque<HistoryEntry> history_;
};

}  // namespace mydev
