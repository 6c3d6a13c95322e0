#include "memory/stats.h"

#include <chrono>

namespace mydev {
namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;

constexpr StatArray DeviceStats::* kEveryStat[] = {
    &DeviceStats::allocation,      &DeviceStats::segment,
    &DeviceStats::active,          &DeviceStats::inactive_split,
    &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes,
    &DeviceStats::active_bytes,    &DeviceStats::inactive_split_bytes,
    &DeviceStats::requested_bytes};

inline void increase(StatArray& stat, const Block& block, size_t amount) {
  stat[kAll].increase(amount);
  stat[block.home->is_small ? kSmall : kLarge].increase(amount);
}

inline void decrease(StatArray& stat, const Block& block, size_t amount) {
  stat[kAll].decrease(amount);
  stat[block.home->is_small ? kSmall : kLarge].decrease(amount);
}

}  // namespace

Stats::Stats(c10::DeviceIndex device) : device_(kDeviceType, device) {
  counters_.max_split_size = -1;
}

void Stats::allocated(const Block& block) {
  increase(counters_.allocation, block, 1);
  increase(counters_.allocated_bytes, block, block.size);
  increase(counters_.active, block, 1);
  increase(counters_.active_bytes, block, block.size);
  increase(counters_.requested_bytes, block, block.requested);
  note("alloc", *block.home, block.address(), block.requested, block.allocated_at);
  c10::reportMemoryUsageToProfiler(block.address(), block.size, allocated_bytes(), reserved_bytes(),
                                   device_);
}

void Stats::free_requested(const Block& block, const Stack& stack) {
  decrease(counters_.allocation, block, 1);
  decrease(counters_.allocated_bytes, block, block.size);
  note("free_requested", *block.home, block.address(), block.requested, stack);
  c10::reportMemoryUsageToProfiler(block.address(), -static_cast<int64_t>(block.size),
                                   allocated_bytes(), reserved_bytes(), device_);
}

void Stats::free_completed(const Block& block, const Stack& stack) {
  decrease(counters_.active, block, 1);
  decrease(counters_.active_bytes, block, block.size);
  decrease(counters_.requested_bytes, block, block.requested);
  note("free_completed", *block.home, block.address(), block.requested, stack);
}

void Stats::listed(const Block& block) {
  if (!block.is_split() || block.segment->page_size != 0) return;
  increase(counters_.inactive_split, block, 1);
  increase(counters_.inactive_split_bytes, block, block.size);
}

void Stats::unlisted(const Block& block) {
  if (!block.is_split() || block.segment->page_size != 0) return;
  decrease(counters_.inactive_split, block, 1);
  decrease(counters_.inactive_split_bytes, block, block.size);
}

void Stats::segment_added(const Block& whole, const Stack& stack) {
  ++counters_.num_device_alloc;
  increase(counters_.segment, whole, 1);
  increase(counters_.reserved_bytes, whole, whole.size);
  note("segment_alloc", *whole.home, whole.address(), whole.size, stack);
}

void Stats::segment_released(const Block& whole) {
  ++counters_.num_device_free;
  decrease(counters_.segment, whole, 1);
  decrease(counters_.reserved_bytes, whole, whole.size);
  note("segment_free", *whole.home, whole.address(), whole.size, nullptr);
}

void Stats::pages_reserved(const Block& block, size_t size, const Stack& stack) {
  ++counters_.num_device_alloc;
  increase(counters_.reserved_bytes, block, size);
  note("segment_map", *block.home, block.address(), size, stack);
}

void Stats::pages_released(const Block& block, size_t size) {
  ++counters_.num_device_free;
  decrease(counters_.reserved_bytes, block, size);
  note("segment_unmap", *block.home, block.address(), size, nullptr);
}

void Stats::out_of_memory(const FreeList& list, size_t requested, const Stack& stack) {
  ++counters_.num_ooms;
  note("oom", list, nullptr, requested, stack);
  c10::reportOutOfMemoryToProfiler(requested, allocated_bytes(), reserved_bytes(), device_);
}

void Stats::reset_accumulated() {
  for (const auto member : kEveryStat) {
    for (auto& stat : counters_.*member) stat.reset_accumulated();
  }
  counters_.num_alloc_retries = counters_.num_ooms = 0;
  counters_.num_device_alloc = counters_.num_device_free = 0;
}

void Stats::reset_peaks() {
  for (const auto member : kEveryStat) {
    for (auto& stat : counters_.*member) stat.reset_peak();
  }
}

void Stats::keep_history(size_t length) {
  history_length_ = length;
  while (history_.size() > length) history_.pop_front();
}

inline void Stats::note(const char* action, const FreeList& list, const void* address, size_t size,
                        const Stack& stack) {
  if (history_length_ == 0) return;
  if (history_.size() == history_length_) history_.pop_front();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  history_.push_back({action, address, size, list.stream.id(), list.pool,
                      device_info(device_.index()).total_memory - reserved_bytes(),
                      std::chrono::duration_cast<std::chrono::microseconds>(now).count(), stack});
}

}  // namespace mydev
