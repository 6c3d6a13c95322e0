// The counters of one device's cache, its history, and reports to the profiler.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <deque>

#include "memory/block.h"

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

// The cache calls all of these under its lock.
class Stats {
 public:
  explicit Stats(c10::DeviceIndex device);

  void allocated(const Block& block);
  void free_requested(const Block& block, const Stack& stack);
  void free_completed(const Block& block, const Stack& stack);
  void listed(const Block& block);  // In a free list.
  void unlisted(const Block& block);
  void segment_added(const Block& whole, const Stack& stack);
  void segment_released(const Block& whole);
  void pages_reserved(const Block& block, size_t size, const Stack& stack);
  void pages_released(const Block& block, size_t size);
  void retried() { ++counters_.num_alloc_retries; }
  void out_of_memory(const FreeList& list, size_t requested, const Stack& stack);

  size_t allocated_bytes() const { return counters_.allocated_bytes[0].current; }
  size_t active_bytes() const { return counters_.active_bytes[0].current; }
  size_t reserved_bytes() const { return counters_.reserved_bytes[0].current; }

  const c10::CachingDeviceAllocator::DeviceStats& counters() const { return counters_; }
  void reset_accumulated();
  void reset_peaks();

  // Keeps the last `length` entries from now on. 0 stops and forgets.
  void keep_history(size_t length);
  const std::deque<HistoryEntry>& history() const { return history_; }

 private:
  void note(const char* action, const FreeList& list, const void* address, size_t size,
            const Stack& stack);

  const c10::Device device_;
  c10::CachingDeviceAllocator::DeviceStats counters_;
  size_t history_length_ = 0;
  std::deque<HistoryEntry> history_;
};

}  // namespace mydev
