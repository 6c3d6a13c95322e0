#include "runtime/ledger.h"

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

Ledger::Ledger(c10::DeviceIndex device) : device_(kDeviceType, device) {
  stats_.max_split_size = -1;
}

void Ledger::allocated(const Block& block) {
  increase(stats_.allocation, block, 1);
  increase(stats_.allocated_bytes, block, block.size);
  increase(stats_.active, block, 1);
  increase(stats_.active_bytes, block, block.size);
  increase(stats_.requested_bytes, block, block.requested);
  note("alloc", *block.home, block.address(), block.requested, block.allocated_at);
  c10::reportMemoryUsageToProfiler(block.address(), block.size, allocated_bytes(), reserved_bytes(),
                                   device_);
}

void Ledger::free_requested(const Block& block, const Stack& stack) {
  decrease(stats_.allocation, block, 1);
  decrease(stats_.allocated_bytes, block, block.size);
  note("free_requested", *block.home, block.address(), block.requested, stack);
  c10::reportMemoryUsageToProfiler(block.address(), -static_cast<int64_t>(block.size),
                                   allocated_bytes(), reserved_bytes(), device_);
}

void Ledger::free_completed(const Block& block, const Stack& stack) {
  decrease(stats_.active, block, 1);
  decrease(stats_.active_bytes, block, block.size);
  decrease(stats_.requested_bytes, block, block.requested);
  note("free_completed", *block.home, block.address(), block.requested, stack);
}

void Ledger::listed(const Block& block) {
  if (!block.is_split()) return;
  increase(stats_.inactive_split, block, 1);
  increase(stats_.inactive_split_bytes, block, block.size);
}

void Ledger::unlisted(const Block& block) {
  if (!block.is_split()) return;
  decrease(stats_.inactive_split, block, 1);
  decrease(stats_.inactive_split_bytes, block, block.size);
}

void Ledger::segment_added(const Block& whole, const Stack& stack) {
  ++stats_.num_device_alloc;
  increase(stats_.segment, whole, 1);
  increase(stats_.reserved_bytes, whole, whole.size);
  note("segment_alloc", *whole.home, whole.address(), whole.size, stack);
}

void Ledger::segment_released(const Block& whole) {
  ++stats_.num_device_free;
  decrease(stats_.segment, whole, 1);
  decrease(stats_.reserved_bytes, whole, whole.size);
  note("segment_free", *whole.home, whole.address(), whole.size, nullptr);
}

void Ledger::out_of_memory(const FreeList& list, size_t requested, const Stack& stack) {
  ++stats_.num_ooms;
  note("oom", list, nullptr, requested, stack);
  c10::reportOutOfMemoryToProfiler(requested, allocated_bytes(), reserved_bytes(), device_);
}

void Ledger::reset_accumulated() {
  for (const auto member : kEveryStat) {
    for (auto& stat : stats_.*member) stat.reset_accumulated();
  }
  stats_.num_alloc_retries = stats_.num_ooms = 0;
  stats_.num_device_alloc = stats_.num_device_free = 0;
}

void Ledger::reset_peaks() {
  for (const auto member : kEveryStat) {
    for (auto& stat : stats_.*member) stat.reset_peak();
  }
}

void Ledger::keep_history(size_t length) {
  history_length_ = length;
  while (history_.size() > length) history_.pop_front();
}

inline void Ledger::note(const char* action, const FreeList& list, const void* address, size_t size,
                         const Stack& stack) {
  if (history_length_ == 0) return;
  if (history_.size() == history_length_) history_.pop_front();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  history_.push_back({action, address, size, list.stream.id(), list.pool,
                      device_info(device_.index()).total_memory - reserved_bytes(),
                      std::chrono::duration_cast<std::chrono::microseconds>(now).count(), stack});
}

}  // namespace mydev
