// Note [A dry run]
// A dry run is the same device with no bytes. The cache, streams, autograd and the native ops work
// as ever, so it allocates what a real run allocates. But segments are addresses with no RAM behind
// them, and work on values that are absent (values.h) is not done: a launch of the driver's is
// skipped, and a bridged op gets its results' shapes from torch's Meta kernel. The CPU's own ops do
// the same, so that a model takes no RAM while it is built. docs/fit.md is the guide.
#pragma once

#include "tools/dry_run/ledger.h"

namespace mydev::dry_run {

// Before the device's first allocation. It lasts for the process.
void start(size_t context_bytes, Sites (*find_sites)());

}  // namespace mydev::dry_run
