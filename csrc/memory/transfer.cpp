#include "memory/transfer.h"

#include <array>
#include <cstring>

#include "core/event.h"
#include "core/stream_lock.h"
#include "memory/segment.h"
#include "memory/snapshot.h"

namespace mydev {
namespace {

MydevPtr place(const void* address, size_t size) {
  return locate(address, size).for_driver();
}

// `call` takes a driver stream and returns a status. It owns what it uses, and looks addresses up
// each time, since a replay may come after their memory is gone.
template <class Call>
void launch_bytes(Launch::Kind kind, const char* name, c10::Stream stream, const Region& to,
                  const Region& from, const Call& call) {
  before_write(to);
  const StreamLock lock(stream);
  launch([&] { return Launch{kind, name, stream, {from}, {to}}; },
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
  copy_to_device(stream, Region{{to, size}}, Region{{from, size, true}});
}

void copy_to_device(c10::Stream stream, const Region& to, const Region& from) {
  launch_bytes(Launch::Kind::kCopy, "Memcpy HtoD", stream, to, from,
               [to = Range(to), from = from.address](MydevStream on) {
                 return driver().copy_to_device(on, place(to.address, to.size), from, to.size);
               });
}

void copy_to_host(c10::Stream stream, void* to, const void* from, size_t size) {
  copy_to_host(stream, Region{{to, size, true}}, Region{{from, size}});
}

void copy_to_host(c10::Stream stream, const Region& to, const Region& from) {
  launch_bytes(Launch::Kind::kCopy, "Memcpy DtoH", stream, to, from,
               [to = const_cast<void*>(to.address), from = Range(from)](MydevStream on) {
                 return driver().copy_to_host(on, to, place(from.address, from.size), from.size);
               });
}

void copy_on_device(c10::Stream stream, void* to, const void* from, size_t size) {
  copy_on_device(stream, Region{{to, size}}, Region{{from, size}});
}

void copy_on_device(c10::Stream stream, const Region& to, const Region& from) {
  launch_bytes(Launch::Kind::kCopy, "Memcpy DtoD", stream, to, from,
               [to = to.address, from = from.address, size = to.size](MydevStream on) {
                 return driver().copy_on_device(on, place(to, size), place(from, size), size);
               });
}

bool fill(c10::Stream stream, const Region& to, const void* pattern, size_t pattern_size) {
  if (driver().fill == nullptr) return false;
  std::array<char, 16> kept{};
  std::memcpy(kept.data(), pattern, pattern_size);
  launch_bytes(Launch::Kind::kKernel, "fill", stream, to, {}, [=, to = Range(to)](MydevStream on) {
    return driver().fill(on, place(to.address, to.size), kept.data(), pattern_size,
                         to.size / pattern_size);
  });
  return true;
}

void copy_and_wait(c10::Stream stream, c10::function_ref<void()> queue_copy) {
  // Ctrl-C and earlier failures get their turn before the copy is queued, and none after.
  drain(stream);
  queue_copy();
  Event(stream).wait();
  report_failures(stream.device_index());
}

}  // namespace mydev
