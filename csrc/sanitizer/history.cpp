#include "sanitizer/history.h"

#include <algorithm>
#include <ranges>

#include "sanitizer/bytes.h"

namespace mydev::sanitizer {

// These bound the cost of a loop over a tensor's elements.
constexpr size_t kMostEntries = 8192, kLookBack = 8;

const Access* History::conflict(const Region& region, bool writes, const Clock& clock) const {
  for (const Lane& lane : lanes_) {
    for (const Entry& entry : std::views::reverse(lane.entries)) {
      if (clock.covers(entry.access.tick)) break;
      if ((writes || entry.access.writes) && overlap(entry.region, region)) return &entry.access;
    }
  }
  return nullptr;
}

void History::add(const Region& region, const Access& access, const Clock& host) {
  auto lane = std::ranges::find(lanes_, access.tick.lane, &Lane::number);
  if (lane == lanes_.end()) lane = lanes_.insert(lane, Lane{access.tick.lane});
  std::vector<Entry>& entries = lane->entries;

  const auto is_done = [&](const Entry& entry) { return host.covers(entry.access.tick); };
  entries.erase(entries.begin(), entries.size() < kMostEntries
                                     ? std::ranges::find_if_not(entries, is_done)
                                     : entries.begin() + kMostEntries / 2);
  // Whatever would race with such an entry races with the new one too.
  const auto is_replaced = [&](const Entry& entry) {
    return (access.writes || !entry.access.writes) && holds(region, entry.region);
  };
  const auto recent = entries.end() - std::min(entries.size(), kLookBack);
  entries.erase(std::remove_if(recent, entries.end(), is_replaced), entries.end());
  entries.push_back({region, access});
}

void History::forget(Range range) {
  for (Lane& lane : lanes_) {
    std::erase_if(lane.entries, [&](const Entry& entry) { return entry.region.meets(range); });
  }
}

std::vector<Access> History::newest_of_each_stream() const {
  std::vector<Access> newest;
  for (const Lane& lane : lanes_) {
    if (!lane.entries.empty()) newest.push_back(lane.entries.back().access);
  }
  return newest;
}

}  // namespace mydev::sanitizer
