// What the runtime does otherwise while the device stands in for a GPU. See docs/as-cuda.md.
#pragma once

#include <atomic>

#include "core/device.h"

namespace mydev {

enum class StandIn { kNothing, kCuda, kMps };
inline std::atomic<StandIn> stand_in = StandIn::kNothing;

// For the messages that programs match, which name the GPU.
inline std::string shown_name(const char* for_cuda = "cuda") {
  return stand_in == StandIn::kNothing ? backend_name()
         : stand_in == StandIn::kCuda  ? for_cuda
                                       : "mps";
}

inline std::string shown(c10::Device device) {
  if (!device.is_privateuseone()) return device.str();
  return shown_name() + (device.has_index() ? ":" + std::to_string(device.index()) : "");
}

// Note [A card's memory]
// For a named card, the figures are those that the card would give. So the cache keeps exactly
// CUDA's policy, and a CPU kernel's temporaries, which CUDA's kernel does without, come from the
// host.
inline std::atomic<bool> counts_as_card = false;

// See Note [A dry run]. Both are set before the first allocation.
inline bool is_dry_run = false;
inline size_t context_bytes = 0;  // Of each device's capacity, what the cache can't have.

}  // namespace mydev
