#include "runtime/pinned_allocator.h"

#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/event.h"

namespace mydev {
namespace {

constexpr size_t kSmallestBlock = 4096;

struct PinnedBlock {
  char* data;
  size_t size;
  std::vector<c10::Stream> streams{};  // While allocated.
  std::vector<Event> events{};         // While cached.

  bool is_idle() const { return std::ranges::all_of(events, &Event::is_done); }
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {};
    const MydevDriver& table = driver();
    TORCH_CHECK_WITH(OutOfMemoryError, size <= size_t{1} << 62, "mydev: can't pin ", size,
                     " bytes");
    size = std::bit_ceil(std::max(size, kSmallestBlock));

    const std::lock_guard lock(mutex_);
    PinnedBlock* block = take_cached(size);
    if (block == nullptr) block = create(table, size);
    stats_.active_requests.increase(1);
    stats_.active_bytes.increase(size);
    return {block->data, block->data, free, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool record_event(void* address, void*, c10::Stream stream) override {
    if (in_bad_fork()) return false;
    const std::lock_guard lock(mutex_);
    PinnedBlock* block = find(address);
    if (block == nullptr) return false;
    if (std::ranges::find(block->streams, stream) == block->streams.end()) {
      block->streams.push_back(stream);
    }
    return true;
  }

  void empty_cache() override {
    const MydevDriver& table = driver();
    const std::lock_guard lock(mutex_);
    std::erase_if(cached_, [&](const auto& entry) {
      if (!entry.second->is_idle()) return false;
      destroy(table, *entry.second);
      return true;
    });
  }

  at::HostStats get_stats() override {
    driver();  // Throws in a forked child, where the lock may be held for good.
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void reset_accumulated_stats() override {
    driver();
    const std::lock_guard lock(mutex_);
    for (auto* stat : every_stat()) stat->reset_accumulated();
    stats_.num_host_alloc = stats_.num_host_free = 0;
  }

  void reset_peak_stats() override {
    driver();
    const std::lock_guard lock(mutex_);
    for (auto* stat : every_stat()) stat->reset_peak();
  }

  bool contains(const void* address) {
    const std::lock_guard lock(mutex_);
    return find(address) != nullptr;
  }

  static PinnedAllocator& instance() {
    // Never destroyed, since tensors may outlive static objects.
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

 private:
  static void free(void* address) {
    if (in_bad_fork()) return;
    PinnedAllocator& self = instance();
    std::unique_lock lock(self.mutex_);
    PinnedBlock* block = self.find(address);
    observe_order([&](OrderObserver& observer) {
      lock.unlock();  // The observer asks is_pinned() under a lock of its own.
      observer.freeing_pinned({block->data, block->size, /*on_host=*/true});
      lock.lock();
    });
    block->events = std::vector<Event>(block->streams.begin(), block->streams.end());
    block->streams.clear();
    self.cached_.emplace(block->size, block);
    self.stats_.active_requests.decrease(1);
    self.stats_.active_bytes.decrease(block->size);
  }

  PinnedBlock* find(const void* address) {
    const char* byte = static_cast<const char*>(address);
    const auto below = blocks_.lower_bound(byte);
    if (below == blocks_.end() || byte >= below->first + below->second.size) return nullptr;
    return &below->second;
  }

  PinnedBlock* take_cached(size_t size) {
    // Blocks of one size stand in the order that they were freed, so the first is likeliest idle.
    const auto [first, last] = cached_.equal_range(size);
    const auto idle =
        std::find_if(first, last, [](auto& entry) { return entry.second->is_idle(); });
    if (idle == last) return nullptr;
    PinnedBlock* block = idle->second;
    cached_.erase(idle);
    block->events.clear();
    return block;
  }

  PinnedBlock* create(const MydevDriver& table, size_t size) {
    void* data = nullptr;
    if (table.pinned_create != nullptr) {
      check(table.pinned_create(size, &data));
    } else {
      data = c10::alloc_cpu(size);
    }
    ++stats_.num_host_alloc;
    stats_.allocations.increase(1);
    stats_.allocated_bytes.increase(size);
    char* bytes = static_cast<char*>(data);
    return &blocks_.emplace(bytes, PinnedBlock{bytes, size}).first->second;
  }

  void destroy(const MydevDriver& table, const PinnedBlock& block) {
    ++stats_.num_host_free;
    stats_.allocations.decrease(1);
    stats_.allocated_bytes.decrease(block.size);
    char* const data = block.data;
    if (table.pinned_destroy != nullptr) {
      table.pinned_destroy(data, block.size);
    } else {
      c10::free_cpu(data);
    }
    blocks_.erase(data);
  }

  std::array<c10::CachingAllocator::Stat*, 4> every_stat() {
    return {&stats_.active_requests, &stats_.active_bytes, &stats_.allocations,
            &stats_.allocated_bytes};
  }

  std::mutex mutex_;
  std::map<const char*, PinnedBlock, std::greater<>> blocks_;
  std::multimap<size_t, PinnedBlock*> cached_;
  at::HostStats stats_;
};

}  // namespace

at::HostAllocator* pinned_allocator() {
  return &PinnedAllocator::instance();
}

bool is_pinned(const void* address) {
  return !in_bad_fork() && PinnedAllocator::instance().contains(address);
}

}  // namespace mydev
