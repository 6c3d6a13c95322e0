#include "sanitizer/bytes.h"

#include <algorithm>
#include <bit>

namespace mydev::sanitizer {
namespace {

// A region as runs of bytes of one length.
class Runs {
 public:
  explicit Runs(const Region& region) : first_(region.begin()), length_(region.size) {
    if (region.sizes.empty() || region.size == 0) return;
    length_ = c10::elementSize(region.dtype);
    for (size_t i = 0; i < region.sizes.size(); ++i) {
      if (region.sizes[i] > 1) steps_.push_back({region.strides[i] * length_, region.sizes[i]});
    }
    std::ranges::sort(steps_, std::greater<>());
    // Steps that leave no gap make the run longer.
    while (!steps_.empty() && steps_.back().bytes <= length_) {
      length_ += (steps_.back().count - 1) * steps_.back().bytes;
      steps_.pop_back();
    }
  }

  bool has_gaps() const { return !steps_.empty(); }
  size_t length() const { return length_; }

  // Calls visit(start) until it returns false, and returns whether it never did.
  template <class Visit>
  bool every(const Visit& visit) const {
    return every(visit, first_, 0);
  }

 private:
  struct Step {
    size_t bytes;
    int64_t count;
    auto operator<=>(const Step&) const = default;
  };

  template <class Visit>
  bool every(const Visit& visit, uintptr_t start, size_t depth) const {
    if (depth == steps_.size()) return visit(start);
    for (int64_t i = 0; i < steps_[depth].count; ++i) {
      if (!every(visit, start + i * steps_[depth].bytes, depth + 1)) return false;
    }
    return true;
  }

  uintptr_t first_;
  size_t length_;
  c10::SmallVector<Step, 5> steps_;
};

}  // namespace

bool overlap(const Region& a, const Region& b) {
  if (!a.meets(b)) return false;
  const Runs of_a(a), of_b(b);
  std::vector<uintptr_t> starts;
  of_a.every([&](uintptr_t start) { return starts.push_back(start), true; });
  std::ranges::sort(starts);
  return !of_b.every([&](uintptr_t start) {
    const auto next = std::ranges::upper_bound(starts, start - of_a.length());
    return next == starts.end() || *next >= start + of_b.length();
  });
}

bool holds(const Region& outer, const Region& inner) {
  if (inner.begin() < outer.begin() || inner.end() > outer.end()) return false;
  return (outer.address == inner.address && outer.dtype == inner.dtype &&
          outer.sizes == inner.sizes && outer.strides == inner.strides) ||
         !Runs(outer).has_gaps();
}

template <class Visit>
bool WrittenBytes::every_word(const Region& region, const Visit& visit) const {
  const Runs runs(region);
  return runs.every([&](uintptr_t start) {
    // A graph's replay may touch a pool's memory that has since been cut up in another way.
    const size_t end = std::min(start + runs.length(), allocation_.end()) - allocation_.begin();
    for (size_t byte = start - allocation_.begin(); byte < end; byte = (byte | 63) + 1) {
      const size_t count = std::min(end - byte, 64 - byte % 64);
      if (!visit(byte / 64, ~uint64_t{0} >> (64 - count) << byte % 64)) return false;
    }
    return true;
  });
}

void WrittenBytes::add(const Region& region) {
  if (unwritten_ == 0) return;
  if (holds(region, Region{allocation_})) {
    unwritten_ = 0;
  } else {
    bits_.resize((allocation_.size + 63) / 64);
    every_word(region, [&](size_t i, uint64_t mask) {
      unwritten_ -= std::popcount(mask & ~bits_[i]);
      bits_[i] |= mask;
      return true;
    });
  }
  if (unwritten_ == 0) bits_ = std::vector<uint64_t>();
}

void WrittenBytes::add_copy(const Region& to, const WrittenBytes& source, const Region& from) {
  if (!source.has_any(from)) return;
  const bool keeps_places = to.sizes == from.sizes && to.strides == from.strides &&
                            !Runs(to).has_gaps() && from.end() <= source.allocation_.end();
  if (!keeps_places) return add(to);

  const size_t from_item = c10::elementSize(from.dtype), to_item = c10::elementSize(to.dtype);
  const size_t count = from.size / from_item, start = from.begin() - source.allocation_.begin();
  const auto is_written = [&](size_t i) {
    const size_t byte = start + i * from_item;
    return (source.bits_[byte / 64] >> byte % 64 & 1) != 0;
  };
  std::vector<Range> runs;  // Listed first, since the source may be this allocation.
  for (size_t i = 0, first = 0; i <= count; ++i) {
    if (i < count && is_written(i)) continue;
    if (first < i) {
      runs.push_back(
          {static_cast<const char*>(to.address) + first * to_item, (i - first) * to_item});
    }
    first = i + 1;
  }
  for (const Range& run : runs) add(Region{run});
}

bool WrittenBytes::has_all(const Region& region) const {
  if (bits_.empty()) return unwritten_ == 0;
  return every_word(region, [&](size_t i, uint64_t mask) { return (bits_[i] & mask) == mask; });
}

bool WrittenBytes::has_any(const Region& region) const {
  if (bits_.empty()) return unwritten_ == 0;
  return !every_word(region, [&](size_t i, uint64_t mask) { return (bits_[i] & mask) == 0; });
}

}  // namespace mydev::sanitizer
