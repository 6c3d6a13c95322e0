#include "runtime/block_cache.h"

#include <algorithm>
#include <limits>

namespace mydev {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

// These are CUDA's, so that a program's memory figures here foretell those on a GPU.
constexpr size_t kBlockUnit = 512;
constexpr size_t kLargestSmallBlock = 1 << 20;
constexpr size_t kSegmentUnit = 2 << 20;
constexpr size_t kSharedSegment = 20 << 20;  // For large blocks of under half its size.

constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;
constexpr size_t kAnySize = std::numeric_limits<size_t>::max();

constexpr StatArray DeviceStats::* kEveryStat[] = {
    &DeviceStats::allocation,      &DeviceStats::segment,
    &DeviceStats::active,          &DeviceStats::inactive_split,
    &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes,
    &DeviceStats::active_bytes,    &DeviceStats::inactive_split_bytes,
    &DeviceStats::requested_bytes};

size_t round_up(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

void increase(StatArray& stat, const Block* block, size_t amount) {
  stat[kAll].increase(amount);
  stat[block->home->is_small ? kSmall : kLarge].increase(amount);
}

void decrease(StatArray& stat, const Block* block, size_t amount) {
  stat[kAll].decrease(amount);
  stat[block->home->is_small ? kSmall : kLarge].decrease(amount);
}

// Deletes the block that follows `block`.
void absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  delete next;
}

}  // namespace

bool SmallestFirst::operator()(const Block* a, const Block* b) const {
  if (a->size != b->size) return a->size < b->size;
  return a->segment != b->segment ? std::less<>()(a->segment, b->segment) : a->offset < b->offset;
}

BlockCache& BlockCache::of(c10::DeviceIndex device) {
  // Never destroyed, since tensors may outlive static objects.
  static const auto& caches = *[] {
    auto* all = new std::vector<BlockCache*>;
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) all->push_back(new BlockCache(i));
    return all;
  }();
  driver();  // Throws in a forked child, where the cache's lock may be held for good.
  return *caches[resolve(device)];
}

BlockCache::BlockCache(c10::DeviceIndex device)
    : device_(device), limit_(device_info(device).total_memory) {
  stats_.max_split_size = -1;
}

Block* BlockCache::allocate(c10::Stream stream, size_t requested) {
  const std::lock_guard lock(mutex_);
  if (requested > limit_) throw_out_of_memory(requested);
  if (!awaiting_streams_.empty()) recycle_finished(/*wait=*/false);

  const size_t size = round_up(requested, kBlockUnit);
  FreeList& list = free_list(stream, size <= kLargestSmallBlock);
  Block* block = take_best_fit(list, size);
  if (block == nullptr) block = grow(list, size, requested);

  // A large list has no use for a remainder that only small requests could fill.
  const size_t rest = block->size - size;
  if (rest > (list.is_small ? 0 : kLargestSmallBlock)) {
    auto* tail = new Block{block->segment, block->offset + size, rest, &list};
    tail->previous = block;
    tail->next = block->next;
    if (tail->next != nullptr) tail->next->previous = tail;
    block->next = tail;
    block->size = size;
    insert_free(tail);
  }

  block->state = Block::State::kAllocated;
  block->requested = requested;
  increase(stats_.allocation, block, 1);
  increase(stats_.allocated_bytes, block, block->size);
  increase(stats_.active, block, 1);
  increase(stats_.active_bytes, block, block->size);
  increase(stats_.requested_bytes, block, requested);
  most_ever_active_ = std::max<size_t>(most_ever_active_, stats_.active_bytes[kAll].current);
  report_to_profiler(block, block->size);
  return block;
}

void BlockCache::free(Block* block) {
  const std::lock_guard lock(mutex_);
  decrease(stats_.allocation, block, 1);
  decrease(stats_.allocated_bytes, block, block->size);
  report_to_profiler(block, -static_cast<int64_t>(block->size));
  if (block->other_streams.empty()) return recycle(block);

  block->state = Block::State::kAwaitingStreams;
  std::vector<Event> events(block->other_streams.begin(), block->other_streams.end());
  block->other_streams.clear();
  awaiting_streams_.emplace_back(block, std::move(events));
}

void BlockCache::record_stream(Block* block, c10::Stream stream) {
  const std::lock_guard lock(mutex_);
  std::vector<c10::Stream>& others = block->other_streams;
  if (stream != block->home->stream && std::ranges::find(others, stream) == others.end()) {
    others.push_back(stream);
  }
}

void BlockCache::release_unused() {
  const std::lock_guard lock(mutex_);
  recycle_finished(/*wait=*/true);
  release_segments(kAnySize);
}

FreeList& BlockCache::free_list(c10::Stream stream, bool is_small) {
  const std::pair key(stream.id(), is_small);
  auto found = free_lists_.find(key);
  if (found == free_lists_.end())
    found = free_lists_.emplace(key, FreeList{stream, is_small}).first;
  return found->second;
}

Block* BlockCache::take_best_fit(FreeList& list, size_t size) {
  Block wanted{nullptr, 0, size, &list};
  const auto found = list.blocks.lower_bound(&wanted);
  if (found == list.blocks.end()) return nullptr;
  Block* block = *found;
  erase_free(block);
  return block;
}

Block* BlockCache::grow(FreeList& list, size_t size, size_t requested) {
  // Device memory may be the host's, so the cache must not wait for a failure before it shrinks.
  // Once it is well past what the program ever needed, segments that are too small make room.
  const size_t needed = round_up(size, kSegmentUnit);
  const size_t ever_needed = std::max(most_ever_active_, stats_.active_bytes[kAll].current + size);
  if (stats_.reserved_bytes[kAll].current + needed > ever_needed * 3 / 2 + 4 * kSharedSegment) {
    release_segments(/*smaller_than=*/needed);
  }

  const size_t preferred = !list.is_small && size < kSharedSegment / 2 ? kSharedSegment : needed;
  if (Block* block = add_segment(list, preferred)) return block;

  ++stats_.num_alloc_retries;
  recycle_finished(/*wait=*/true);
  if (Block* block = take_best_fit(list, size)) return block;
  release_segments(kAnySize);
  if (Block* block = add_segment(list, needed)) return block;
  throw_out_of_memory(requested);
}

Block* BlockCache::add_segment(FreeList& list, size_t size) {
  if (stats_.reserved_bytes[kAll].current + size > limit_) return nullptr;
  std::unique_ptr<Segment> segment = Segment::create(device_, size);
  if (!segment) return nullptr;
  auto* block = new Block{segment.get(), 0, size, &list};
  segments_.emplace(block, std::move(segment));
  ++stats_.num_device_alloc;
  increase(stats_.segment, block, 1);
  increase(stats_.reserved_bytes, block, size);
  return block;
}

void BlockCache::release_segments(size_t smaller_than) {
  std::erase_if(segments_, [&](const auto& entry) {
    Block* block = entry.first;
    if (block->state != Block::State::kFree || block->is_split() || block->size >= smaller_than) {
      return false;
    }
    Event(block->home->stream).wait();  // See Note [A block belongs to a stream].
    erase_free(block);
    ++stats_.num_device_free;
    decrease(stats_.segment, block, 1);
    decrease(stats_.reserved_bytes, block, block->size);
    delete block;
    return true;
  });
}

void BlockCache::recycle(Block* block) {
  decrease(stats_.active, block, 1);
  decrease(stats_.active_bytes, block, block->size);
  decrease(stats_.requested_bytes, block, block->requested);
  block->state = Block::State::kFree;
  if (block->next != nullptr && block->next->state == Block::State::kFree) {
    erase_free(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && block->previous->state == Block::State::kFree) {
    block = block->previous;
    erase_free(block);
    absorb_next(block);
  }
  insert_free(block);
}

void BlockCache::recycle_finished(bool wait) {
  std::erase_if(awaiting_streams_, [&](const auto& entry) {
    if (wait) std::ranges::for_each(entry.second, &Event::wait);
    if (!std::ranges::all_of(entry.second, &Event::is_done)) return false;
    recycle(entry.first);
    return true;
  });
}

void BlockCache::insert_free(Block* block) {
  block->home->blocks.insert(block);
  if (!block->is_split()) return;
  increase(stats_.inactive_split, block, 1);
  increase(stats_.inactive_split_bytes, block, block->size);
}

void BlockCache::erase_free(Block* block) {
  block->home->blocks.erase(block);
  if (!block->is_split()) return;
  decrease(stats_.inactive_split, block, 1);
  decrease(stats_.inactive_split_bytes, block, block->size);
}

void BlockCache::report_to_profiler(const Block* block, int64_t change) const {
  c10::reportMemoryUsageToProfiler(block->address(), change, stats_.allocated_bytes[kAll].current,
                                   stats_.reserved_bytes[kAll].current, {kDeviceType, device_});
}

void BlockCache::throw_out_of_memory(size_t requested) {
  ++stats_.num_ooms;
  const size_t allocated = stats_.allocated_bytes[kAll].current;
  const size_t reserved = stats_.reserved_bytes[kAll].current;
  const size_t capacity = device_info(device_).total_memory;
  c10::reportOutOfMemoryToProfiler(requested, allocated, reserved, {kDeviceType, device_});
  TORCH_CHECK_WITH(OutOfMemoryError, false, "mydev out of memory. Tried to allocate ",
                   format_size(requested), ". mydev:", int{device_}, " has a total capacity of ",
                   format_size(capacity), ". ", format_size(allocated), " is allocated, and ",
                   format_size(reserved - allocated), " is reserved but unallocated.");
}

DeviceStats BlockCache::stats() {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void BlockCache::reset_accumulated_stats() {
  const std::lock_guard lock(mutex_);
  for (const auto member : kEveryStat) {
    for (auto& stat : stats_.*member) stat.reset_accumulated();
  }
  stats_.num_alloc_retries = stats_.num_ooms = 0;
  stats_.num_device_alloc = stats_.num_device_free = 0;
}

void BlockCache::reset_peak_stats() {
  const std::lock_guard lock(mutex_);
  for (const auto member : kEveryStat) {
    for (auto& stat : stats_.*member) stat.reset_peak();
  }
}

}  // namespace mydev
