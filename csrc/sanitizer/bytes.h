// The exact bytes of regions. Two column blocks of one matrix share a range, and no byte.
#pragma once

#include <vector>

#include "runtime/launch.h"

namespace mydev::sanitizer {

bool overlap(const Region& a, const Region& b);
// Whether `outer` plainly holds all of `inner`. It may miss that for regions with gaps.
bool holds(const Region& outer, const Region& inner);

// Which bytes of an allocation have been written.
class WrittenBytes {
 public:
  WrittenBytes(Range allocation, bool all)
      : allocation_(allocation), unwritten_(all ? 0 : allocation.size) {}

  void add(const Region& region);
  // `to` is a copy of `from`, of which `source` knows that some bytes are unwritten.
  void add_copy(const Region& to, const WrittenBytes& source, const Region& from);
  bool has_all(const Region& region) const;
  bool has_any(const Region& region) const;

 private:
  // Calls visit(index of a word of bits_, mask) until it returns false, and returns whether it
  // never did.
  template <class Visit>
  bool every_word(const Region& region, const Visit& visit) const;

  Range allocation_;
  size_t unwritten_;
  std::vector<uint64_t> bits_;  // One a byte, and only while some are written and some are not.
};

}  // namespace mydev::sanitizer
