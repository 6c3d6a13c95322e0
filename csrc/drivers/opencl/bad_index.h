// An OpenCL kernel can't fail. So it leaves a note of a bad index, which is read back behind it.
#pragma once

#include <array>

#include "drivers/opencl/kernel_table.h"

namespace opencl {

// For a kernel with the parameter OUT(long, note). The first call wins.
constexpr const char* kReportSource = R"(
#define REPORT(index, detail)                                               \
  if (atomic_xchg((global int*)(note + note_view.offset), 1) == 0) {        \
    AT(note, 1) = index;                                                    \
    AT(note, 2) = detail;                                                   \
  }
)";

inline Operand note_of(Call& call) {
  return call.scratch(MYDEV_INT64, {3});
}

// Calls launch(note). If that reports, the stream fails with message(index, detail).
inline void with_note(Call& call, const std::function<void(const Operand&)>& launch,
                      std::function<std::string(int64_t, int64_t)> message) {
  const Operand note = note_of(call);
  const auto read = std::make_shared<std::array<int64_t, 3>>();
  const size_t offset = note.offset * sizeof(int64_t);
  call.stream->enqueue("clEnqueueFillBuffer", {note.buffer}, cl.EnqueueFillBuffer,
                       note.buffer->memory, read->data(), sizeof(int64_t), offset, sizeof(*read));
  launch(note);
  Event done =
      call.stream->enqueue("clEnqueueReadBuffer", {note.buffer}, cl.EnqueueReadBuffer,
                           note.buffer->memory, false, offset, sizeof(*read), read->data());
  call.stream->inspect_after(std::move(done), [read, message] {
    const auto [is_reported, index, detail] = *read;
    if (is_reported) throw Failure(MYDEV_ERROR_INDEX, message(index, detail));
  });
}

}  // namespace opencl
