// Note [Expandable segments]
// With expandable_segments:True, a card's cache gives each free list one segment that is larger
// than the card, and reserves only those of its pages that blocks have needed. Neighbouring free
// blocks then always merge, and a page can go back from between two tensors.

#include <ranges>

#include "core/stand_in.h"
#include "memory/block_cache.h"

namespace mydev {
namespace {

// The pages that a block of that size would touch at the start of this one.
auto pages_under(const Block& block, size_t size) {
  const size_t page = block.segment->page_size;
  return std::views::iota(block.offset / page, round_up(block.offset + size, page) / page);
}

size_t unreserved_bytes(const Block& block, size_t size) {
  const Segment& segment = *block.segment;
  if (segment.page_size == 0) return 0;
  const auto is_unreserved = [&](size_t page) { return !segment.is_reserved[page]; };
  return segment.page_size * std::ranges::count_if(pages_under(block, size), is_unreserved);
}

// The best fit that needs no new page, or else the first by address.
Block* place_for(const FreeList& list, size_t size) {
  Block* first = nullptr;
  const auto order = [](const Block* block) {
    return std::pair(block->segment->serial, block->offset);
  };
  for (auto next = list.blocks.lower_bound(size); next != list.blocks.end(); ++next) {
    if (unreserved_bytes(**next, size) == 0) return *next;
    if (first == nullptr || order(*next) < order(first)) first = *next;
  }
  return first;
}

}  // namespace

Block* BlockCache::expand(FreeList& list, const Policy& policy, const Stack& stack) {
  for (const bool is_last_try : {false, true}) {
    if (is_last_try) {
      stats_.retried();
      recycle_finished(/*wait=*/true);
      release_segments([](const Segment&) { return true; });
    }
    Block* block = place_for(list, policy.size);
    if (block == nullptr) {
      const size_t page = list.is_small ? kSegmentUnit : policy.shared_segment;
      const size_t size = round_up(std::max(capacity_ + capacity_ / 8, policy.size), page);
      block = adopt(list, Segment::expandable(device_, size, page));
      insert_free(block);
    }
    const size_t more = unreserved_bytes(*block, policy.size);
    if (more != 0) {
      if (!may_reserve(more, is_last_try) || !driver_has_room(stats_.reserved_bytes() + more))
        continue;
      for (size_t page : pages_under(*block, policy.size)) block->segment->is_reserved[page] = true;
      stats_.pages_reserved(*block, more, stack);
    }
    erase_free(block);
    return block;
  }
  return nullptr;
}

// The pages are not the driver's, but only it knows how much RAM there is.
bool BlockCache::driver_has_room(size_t size) {
  if (is_dry_run || Segment::create(device_, size)) return true;
  refusal_ = driver().last_error();
  return false;
}

void BlockCache::release_pages(Block* first) {
  const Segment& segment = *first->segment;
  const size_t page = segment.page_size;
  Event(first->home->stream).wait();  // See Note [A block belongs to a stream].
  for (const Block* block = first; block != nullptr; block = block->next) {
    if (block->state != Block::State::kFree) continue;
    size_t released = 0;
    for (size_t i = round_up(block->offset, page) / page;
         (i + 1) * page <= block->offset + block->size; ++i) {
      if (!segment.is_reserved[i]) continue;
      segment.is_reserved[i] = false;
      segment.give_up_ram(i * page, page);
      released += page;
    }
    if (released != 0) stats_.pages_released(*block, released);
  }
}

}  // namespace mydev
