#include "runtime/transfer.h"

#include <array>
#include <cstring>

#include "runtime/event.h"
#include "runtime/launch.h"
#include "runtime/segment.h"

namespace mydev {
namespace {

MydevPtr place(const void* address, size_t size) {
  return locate(address, size).for_driver();
}

// `call` takes a driver stream and returns a status. It owns what it uses, and looks addresses up
// each time, since a replay may come after their memory is gone.
template <class Call>
void launch_bytes(Launch::Kind kind, const char* name, c10::Stream stream, Range to, Range from,
                  const Call& call) {
  launch([&] { return Launch{kind, name, stream, {Region{from}}, {Region{to}}}; },
         [&](Launch* described) {
           check(call(handle_of(stream)));
           if (!wants_replay(described)) return;
           described->replay = [=](c10::Stream on) {
             launch_bytes(kind, name, on, to, from, call);
           };
         });
}

}  // namespace

void copy_to_device(c10::Stream stream, void* to, const void* from, size_t size) {
  launch_bytes(
      Launch::Kind::kCopy, "Memcpy HtoD", stream, {to, size}, {from, size, true},
      [=](MydevStream on) { return driver().copy_to_device(on, place(to, size), from, size); });
}

void copy_to_host(c10::Stream stream, void* to, const void* from, size_t size) {
  launch_bytes(
      Launch::Kind::kCopy, "Memcpy DtoH", stream, {to, size, true}, {from, size},
      [=](MydevStream on) { return driver().copy_to_host(on, to, place(from, size), size); });
}

void copy_on_device(c10::Stream stream, void* to, const void* from, size_t size) {
  launch_bytes(Launch::Kind::kCopy, "Memcpy DtoD", stream, {to, size}, {from, size},
               [=](MydevStream on) {
                 return driver().copy_on_device(on, place(to, size), place(from, size), size);
               });
}

bool fill(c10::Stream stream, void* to, const void* pattern, size_t pattern_size, size_t count) {
  if (driver().fill == nullptr) return false;
  const size_t size = pattern_size * count;
  std::array<char, 16> kept{};
  std::memcpy(kept.data(), pattern, pattern_size);
  launch_bytes(Launch::Kind::kKernel, "fill", stream, {to, size}, {}, [=](MydevStream on) {
    return driver().fill(on, place(to, size), kept.data(), pattern_size, count);
  });
  return true;
}

void sleep(c10::Stream stream, uint64_t nanoseconds) {
  TORCH_CHECK_NOT_IMPLEMENTED(driver().sleep != nullptr, "_sleep: the driver ", driver_name(),
                              " has no sleep slot");
  launch_bytes(Launch::Kind::kKernel, "sleep", stream, {}, {},
               [=](MydevStream on) { return driver().sleep(on, nanoseconds); });
}

void copy_and_wait(c10::Stream stream, c10::function_ref<void()> queue_copy) {
  // Ctrl-C and earlier failures get their turn before the copy is queued, and none after.
  drain(stream);
  queue_copy();
  Event(stream).wait();
  report_failures(stream.device_index());
}

}  // namespace mydev
