// Moving bytes through the driver. Device addresses are opaque pointers, and no size is 0.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/launch.h"
#include "core/stream.h"

namespace mydev {

// These only queue the work. Host memory must stay alive until it is done.
void copy_to_device(c10::Stream stream, void* to, const void* from, size_t size);
void copy_to_host(c10::Stream stream, void* to, const void* from, size_t size);
void copy_on_device(c10::Stream stream, void* to, const void* from, size_t size);
// The same, for a caller that can tell the launch's observers more of either end.
void copy_to_device(c10::Stream stream, const Region& to, const Region& from);
void copy_to_host(c10::Stream stream, const Region& to, const Region& from);
void copy_on_device(c10::Stream stream, const Region& to, const Region& from);

// Returns false if the driver has no fill.
bool fill(c10::Stream stream, const Region& to, const void* pattern, size_t pattern_size);

// Runs queue_copy() and waits for it. If this throws, no copy is left in the queue, so host memory
// that dies with the exception is safe.
void copy_and_wait(c10::Stream stream, c10::function_ref<void()> queue_copy);

}  // namespace mydev
