#include "memory/block_cache.h"

#include <algorithm>

#include "core/stand_in.h"
#include "memory/pool.h"
#include "memory/shortage.h"

namespace mydev {
namespace {

constexpr size_t kLargeSegment = 64 << 20;

// A small piece that lives long would keep a large segment from the tensors that it was made for.
bool is_too_large(const Segment& segment, size_t size) {
  return segment.size > std::max(kLargeSegment, 3 * size);
}

bool any_segment(const Segment&) {
  return true;
}

Stack gather(Stack (*gatherer)()) {
  return gatherer != nullptr ? gatherer() : nullptr;
}

}  // namespace

BlockCache& BlockCache::of(c10::DeviceIndex device) {
  driver();  // Throws in a forked child, where the cache's lock may be held for good.
  // Never destroyed, since tensors may outlive static objects.
  static const auto caches = [] {
    std::array<BlockCache*, kMaxDevices> all{};
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) {
      all[i] = new BlockCache(i, device_info(i).total_memory, context_bytes);
    }
    return all;
  }();
  return *caches[resolve(device)];
}

BlockCache::BlockCache(c10::DeviceIndex device, size_t capacity, size_t kept_back)
    : device_(device), capacity_(capacity), kept_back_(kept_back), stats_(device) {}

Block* BlockCache::allocate(PoolId pool, c10::Stream stream, size_t requested) {
  Stack stack = gather(callbacks::stack_of_allocation);
  const std::lock_guard lock(mutex_);
  if (!awaiting_streams_.empty()) recycle_finished(/*wait=*/false);
  retired_.destroy_unused(/*wait=*/false);

  const bool is_hit = pool == 0 && last_freed_is_best_fit(stream, requested);
  Block* block = is_hit ? std::exchange(last_freed_, nullptr) : cut(pool, stream, requested, stack);
  block->state = Block::State::kAllocated;
  block->requested = requested;
  block->serial = ++last_serial_;
  block->allocated_at = std::move(stack);
  stats_.allocated(*block);
  most_ever_active_ = std::max(most_ever_active_, stats_.active_bytes());
  high_water_.since_restart = std::max<size_t>(high_water_.since_restart, stats_.allocated_bytes());
  return block;
}

// Whether settle() and cut() would only give the same block back.
bool BlockCache::last_freed_is_best_fit(c10::Stream stream, size_t requested) const {
  const auto is_free = [](const Block* block) {
    return block != nullptr && block->state == Block::State::kFree;
  };
  const Block* last = last_freed_;
  if (last == nullptr || requested > last->size || last->size - requested >= kBlockUnit ||
      last->home->stream != stream || is_free(last->previous)) {
    return false;
  }
  const BlockSet& listed = last->home->blocks;
  auto rival = listed.lower_bound(last->size);
  if (rival != listed.end() && *rival == last->next) ++rival;
  const size_t merged = last->size + (is_free(last->next) ? last->next->size : 0);
  return rival == listed.end() || (*rival)->size > merged;
}

Block* BlockCache::cut(PoolId pool, c10::Stream stream, size_t requested, const Stack& stack) {
  settle();
  FreeList& list = free_list(pool, stream, requested <= kLargestSmallBlock);
  refusal_.clear();
  const MydevCapabilities& can = device_info(device_).capabilities;
  if (requested > capacity_ && !is_dry_run) throw_out_of_memory(list, requested, stack);
  if (round_up(requested, kSegmentUnit) > can.largest_buffer) {
    const size_t largest = can.largest_buffer / kSegmentUnit * kSegmentUnit;
    refusal_ = "the device's largest allocation is " + c10::CachingAllocator::format_size(largest);
    throw_out_of_memory(list, requested, stack);
  }
  Policy policy = Policy::for_request(requested);
  const size_t size = policy.size = round_up(policy.size, can.alignment);
  Block* block = policy.expands ? expand(list, policy, stack)
                                : take_best_fit(list, policy, /*spares_large=*/!counts_as_card);
  if (block == nullptr && !policy.expands) block = grow(list, policy, stack);
  if (block == nullptr) throw_out_of_memory(list, requested, stack);

  // A large list has no use for a remainder that only small requests could fill.
  const bool keeps_any = list.is_small || policy.expands;
  if (keeps_any ? block->size > size
                : block->size - size > kLargestSmallBlock && size < policy.unsplit)
    insert_free(split(block, size));
  return block;
}

void BlockCache::free(Block* block) {
  const Stack stack = gather(callbacks::stack_of_free);
  const std::lock_guard lock(mutex_);
  stats_.free_requested(*block, stack);
  block->state = Block::State::kAwaitingFree;
  if (block->serial <= held_up_to_) return held_.push_back(block);
  if (!block->home->is_small || block->home->pool != 0 || !block->other_streams.empty()) {
    return retire(block, stack);
  }
  settle();
  complete_free(block, stack);
  last_freed_ = block;
}

void BlockCache::settle() {
  if (last_freed_ != nullptr) merge_and_list(std::exchange(last_freed_, nullptr));
}

void BlockCache::record_stream(Block* block, c10::Stream stream) {
  const std::lock_guard lock(mutex_);
  std::vector<c10::Stream>& others = block->other_streams;
  if (stream != block->home->stream && std::ranges::find(others, stream) == others.end()) {
    others.push_back(stream);
  }
}

void BlockCache::release_unused() {
  // The long waits come first, where they hold up no other thread and Ctrl-C can end them.
  std::unique_lock lock(mutex_);
  settle();
  std::vector<Event> events;
  for (const auto& [address, owned] : segments_) {
    const Block* block = owned.first;
    if (block->state == Block::State::kFree && !block->is_split())
      events.emplace_back(block->home->stream);
  }
  for (const auto& [block, awaited] : awaiting_streams_) {
    for (const Event& event : awaited) events.emplace_back(event.stream());
  }
  lock.unlock();
  std::ranges::for_each(events, &Event::wait_interruptibly);

  lock.lock();
  recycle_finished(/*wait=*/true);
  release_segments(any_segment);
  retired_.destroy_unused(/*wait=*/false);
  // A peak from before this call is no reason to let the cache grow that large again.
  most_ever_active_ = stats_.active_bytes();
}

double BlockCache::fraction() {
  const std::lock_guard lock(mutex_);
  return fraction_;
}

void BlockCache::set_fraction(double fraction) {
  TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1, "Invalid fraction value: ", fraction,
                    ". Allowed range: 0~1");
  const std::lock_guard lock(mutex_);
  fraction_ = fraction;
}

uint64_t BlockCache::hold() {
  const std::lock_guard lock(mutex_);
  ++holds_;
  return held_up_to_ = last_serial_;
}

void BlockCache::unhold() {
  const std::lock_guard lock(mutex_);
  if (--holds_ != 0) return;
  held_up_to_ = 0;
  for (Block* block : std::exchange(held_, {})) retire(block, nullptr);
}

Block* BlockCache::block_at(const void* address) {
  const std::lock_guard lock(mutex_);
  return find_block(address);
}

std::optional<std::pair<Range, c10::Stream>> BlockCache::allocation_at(const void* address) {
  const std::lock_guard lock(mutex_);
  const Block* block = find_block(address);
  if (block == nullptr || block->state != Block::State::kAllocated ||
      address >= block->address() + block->requested) {
    return std::nullopt;
  }
  return std::pair(Range{block->address(), block->requested}, block->home->stream);
}

BlockCache::HighWater BlockCache::high_water(bool restart) {
  const std::lock_guard lock(mutex_);
  high_water_.ever = std::max(high_water_.ever, high_water_.since_restart);
  if (restart) high_water_.since_restart = stats_.allocated_bytes();
  return high_water_;
}

size_t BlockCache::overdraft() {
  const std::lock_guard lock(mutex_);
  return overdraft_;
}

size_t BlockCache::allowance() {
  const std::lock_guard lock(mutex_);
  return limit();
}

Block* BlockCache::find_block(const void* address) {
  const auto below = segments_.lower_bound(static_cast<const char*>(address));
  for (Block* block = below == segments_.end() ? nullptr : below->second.first; block != nullptr;
       block = block->next) {
    if (address < block->address() + block->size) return block;
  }
  return nullptr;
}

BlockCache::Snapshot BlockCache::snapshot() {
  const std::lock_guard lock(mutex_);
  settle();
  Snapshot snapshot{{}, stats_.history()};
  for (const auto& [address, owned] : segments_) {
    const FreeList& home = *owned.first->home;
    auto& info = snapshot.segments.emplace_back();
    info.address = reinterpret_cast<size_t>(address);
    info.total_size = owned.segment->size;
    info.stream = reinterpret_cast<void*>(home.stream.id());
    info.is_large = !home.is_small;
    info.owner_private_pool_id = {0, home.pool};
    for (const Block* block = owned.first; block != nullptr; block = block->next) {
      const bool active = block->state != Block::State::kFree;
      info.blocks.push_back({block->size, active ? block->requested : 0, 0,
                             block->state == Block::State::kAllocated, active,
                             block->allocated_at});
    }
    // An expandable segment ends with its last reserved page.
    const std::vector<bool>& pages = owned.segment->is_reserved;
    const size_t beyond = std::find(pages.rbegin(), pages.rend(), true) - pages.rbegin();
    info.total_size -= beyond * owned.segment->page_size;
    info.blocks.back().size -= beyond * owned.segment->page_size;
  }
  return snapshot;
}

FreeList& BlockCache::free_list(PoolId pool, c10::Stream stream, bool is_small) {
  const std::tuple key(pool, stream.id(), is_small);
  const auto found = free_lists_.find(key);
  if (found != free_lists_.end()) return found->second;
  return free_lists_.emplace(key, FreeList{pool, stream, is_small}).first->second;
}

Block* BlockCache::take_best_fit(FreeList& list, const Policy& policy, bool spares_large) {
  const size_t size = policy.size;
  const auto may_take = [&](const Block* block) {
    return block->segment->page_size == 0 &&
           (!spares_large || list.pool != 0 || !is_too_large(*block->segment, size));
  };
  const auto found = std::find_if(list.blocks.lower_bound(size), list.blocks.end(), may_take);
  if (found == list.blocks.end() ||
      (*found)->size >=
          (size < policy.unsplit ? policy.unsplit : size + policy.most_unsplit_waste)) {
    return nullptr;
  }
  Block* block = *found;
  erase_free(block);
  return block;
}

Block* BlockCache::grow(FreeList& list, const Policy& policy, const Stack& stack) {
  const size_t size = policy.size;
  // Device memory may be the host's, so the cache must not wait for a failure before it shrinks.
  // Once it is well past what the program ever needed, unused segments make room.
  const size_t needed = round_up(size, kSegmentUnit);
  const size_t ever_needed = std::max(most_ever_active_, stats_.active_bytes() + size);
  const auto would_exceed = [&](double factor) {
    return !counts_as_card && stats_.reserved_bytes() + needed >
                                  std::max<double>(factor * ever_needed, 4 * policy.shared_segment);
  };
  if (would_exceed(1.2)) {
    release_segments([&](const Segment& segment) {
      return segment.size < needed || is_too_large(segment, size);
    });
  }
  if (would_exceed(1.5)) {
    if (Block* block = take_best_fit(list, policy, /*spares_large=*/false)) return block;
  }
  if (would_exceed(3)) release_segments(any_segment);

  const bool shares = !list.is_small && size < 10 << 20 &&
                      policy.shared_segment <= device_info(device_).capabilities.largest_buffer;
  const size_t preferred = shares ? policy.shared_segment : needed;
  if (Block* block = add_segment(list, preferred, stack)) return block;

  stats_.retried();
  recycle_finished(/*wait=*/true);
  if (Block* block = take_best_fit(list, policy, /*spares_large=*/false)) return block;
  release_segments(any_segment);
  retired_.destroy_unused(/*wait=*/true);
  return add_segment(list, counts_as_card ? preferred : needed, stack, /*is_last_try=*/true);
}

bool BlockCache::may_reserve(size_t more, bool is_last_try) {
  refusal_.clear();
  const size_t reserved = stats_.reserved_bytes() + more;
  if (reserved <= limit()) return true;
  if (!is_dry_run || !is_last_try) return false;
  overdraft_ = std::max(overdraft_, reserved - limit());
  return true;
}

Block* BlockCache::add_segment(FreeList& list, size_t size, const Stack& stack, bool is_last_try) {
  if (!may_reserve(size, is_last_try)) return nullptr;
  std::unique_ptr<Segment> segment = Segment::create(device_, size);
  if (!segment) {
    refusal_ = driver().last_error();
    return nullptr;
  }
  Block* block = adopt(list, std::move(segment));
  stats_.segment_added(*block, stack);
  return block;
}

Block* BlockCache::adopt(FreeList& list, std::unique_ptr<Segment> segment) {
  auto* block = new Block{segment.get(), 0, segment->size, &list};
  segments_.emplace(block->address(), Owned{std::move(segment), block});
  return block;
}

void BlockCache::release_segments(c10::function_ref<bool(const Segment&)> may_go) {
  for (auto next = segments_.begin(); next != segments_.end();) {
    const auto entry = next++;
    Block* block = entry->second.first;
    if (!may_go(*block->segment) || Pool::is_alive(block->home->pool)) continue;
    const bool is_expandable = block->segment->page_size != 0;
    if (is_expandable) release_pages(block);
    if (block->state != Block::State::kFree || block->is_split()) continue;
    Event(block->home->stream).wait();  // See Note [A block belongs to a stream].
    erase_free(block);
    if (!is_expandable) stats_.segment_released(*block);
    delete block;
    retired_.add(std::move(segments_.extract(entry).mapped().segment));
  }

  // Each graph brings a pool, so the lists of dead ones must not pile up.
  std::set<const FreeList*> in_use;
  for (const auto& [address, owned] : segments_) in_use.insert(owned.first->home);
  std::erase_if(free_lists_, [&](const auto& entry) {
    const FreeList& list = entry.second;
    return list.pool != 0 && !in_use.contains(&list) && !Pool::is_alive(list.pool);
  });
}

void BlockCache::retire(Block* block, const Stack& stack) {
  if (block->other_streams.empty()) return recycle(block, stack);
  std::vector<Event> events(block->other_streams.begin(), block->other_streams.end());
  block->other_streams.clear();
  awaiting_streams_.emplace_back(block, std::move(events));
}

void BlockCache::recycle(Block* block, const Stack& stack) {
  complete_free(block, stack);
  merge_and_list(block);
}

void BlockCache::complete_free(Block* block, const Stack& stack) {
  stats_.free_completed(*block, stack ? stack : block->allocated_at);
  block->allocated_at = nullptr;
}

void BlockCache::merge_and_list(Block* block) {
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
  settle();
  std::erase_if(awaiting_streams_, [&](const auto& entry) {
    if (wait) std::ranges::for_each(entry.second, &Event::wait);
    if (!std::ranges::all_of(entry.second, &Event::is_done)) return false;
    recycle(entry.first, nullptr);
    return true;
  });
}

// Leaves `block` with `size` bytes, and returns a block with the rest.
Block* BlockCache::split(Block* block, size_t size) {
  Block* tail = spare_ != nullptr ? std::exchange(spare_, spare_->next) : new Block{};
  tail->segment = block->segment;
  tail->offset = block->offset + size;
  tail->size = block->size - size;
  tail->home = block->home;
  tail->previous = block;
  tail->next = block->next;
  if (tail->next != nullptr) tail->next->previous = tail;
  block->next = tail;
  block->size = size;
  return tail;
}

// The block that follows `block` becomes a spare.
void BlockCache::absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  next->next = std::exchange(spare_, next);
}

void BlockCache::insert_free(Block* block) {
  BlockSet& blocks = block->home->blocks;
  block->place =
      block->node ? blocks.insert(std::move(block->node)).position : blocks.insert(block).first;
  stats_.listed(*block);
}

void BlockCache::erase_free(Block* block) {
  block->node = block->home->blocks.extract(block->place);
  stats_.unlisted(*block);
}

void BlockCache::throw_out_of_memory(const FreeList& list, size_t requested, const Stack& stack) {
  stats_.out_of_memory(list, requested, stack);
  report(
      {device_, requested, limit(), stats_.allocated_bytes(), stats_.reserved_bytes(), refusal_});
}

}  // namespace mydev
