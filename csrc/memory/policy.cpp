#include "memory/policy.h"

#include <c10/core/AllocatorConfig.h>

#include <bit>

#include "core/stand_in.h"

namespace mydev {

Policy Policy::for_request(size_t requested) {
  if (!counts_as_card) return {round_up(requested, kBlockUnit)};
  using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
  const size_t divisions = Config::roundup_power2_divisions(requested);
  const bool is_divided = divisions > 1 && requested > kBlockUnit * divisions;
  return {round_up(requested, is_divided ? std::bit_floor(requested) / divisions : kBlockUnit),
          Config::large_segment_size(), Config::max_split_size(),
          Config::max_non_split_rounding_size(),
          Config::use_expandable_segments() && driver_table().buffer_wrap != nullptr};
}

}  // namespace mydev
