#include "runtime/host_wait.h"

#include "runtime/capture.h"
#include "runtime/tally.h"

namespace mydev {

void forbid_in_capture(c10::Stream stream, std::string_view what) {
  if (const auto capture = Capture::of(stream)) capture->forbid(std::string(what));
}

void note_host_wait(c10::Stream stream, std::string_view what) {
  forbid_in_capture(stream, what);
  tally::count_wait(what);
  const SyncDebugMode mode = sync_debug_mode;
  TORCH_CHECK(mode != SyncDebugMode::kError, "called a synchronizing mydev operation: ", what);
  if (mode == SyncDebugMode::kWarn) TORCH_WARN("called a synchronizing mydev operation: ", what);
}

}  // namespace mydev
