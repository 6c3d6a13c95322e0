#include "runtime/transfer.h"

#include <array>
#include <cstring>

#include "runtime/event.h"
#include "runtime/launch.h"
#include "runtime/segment.h"

namespace mydev {
namespace {

// `call` takes a driver stream and returns a status.
template <class Call>
void launch_copy(const char* name, c10::Stream stream, Range to, Range from, const Call& call) {
  launch([&] { return Launch{Launch::Kind::kCopy, name, stream, {from}, {to}}; },
         [&](Launch*) { check(call(handle_of(stream))); });
}

}  // namespace

void copy_to_device(c10::Stream stream, void* to, const void* from, size_t size) {
  const MydevPtr target = locate(to, size).for_driver();
  launch_copy("Memcpy HtoD", stream, {to, size}, {from, size, true},
              [=](MydevStream on) { return driver().copy_to_device(on, target, from, size); });
}

void copy_to_host(c10::Stream stream, void* to, const void* from, size_t size) {
  const MydevPtr source = locate(from, size).for_driver();
  launch_copy("Memcpy DtoH", stream, {to, size, true}, {from, size},
              [=](MydevStream on) { return driver().copy_to_host(on, to, source, size); });
}

void copy_on_device(c10::Stream stream, void* to, const void* from, size_t size) {
  const MydevPtr target = locate(to, size).for_driver(), source = locate(from, size).for_driver();
  launch_copy("Memcpy DtoD", stream, {to, size}, {from, size},
              [=](MydevStream on) { return driver().copy_on_device(on, target, source, size); });
}

bool fill(c10::Stream stream, void* to, const void* pattern, size_t pattern_size, size_t count) {
  if (driver().fill == nullptr) return false;
  const Range range{to, pattern_size * count};
  const MydevPtr target = locate(to, range.size).for_driver();
  launch([&] { return Launch{Launch::Kind::kKernel, "fill", stream, {}, {range}}; },
         [&](Launch*) {
           check(driver().fill(handle_of(stream), target, pattern, pattern_size, count));
         });
  return true;
}

void copy_and_wait(c10::Stream stream, c10::function_ref<void()> queue_copy) {
  // Ctrl-C and earlier failures get their turn before the copy is queued, and none after.
  drain(stream);
  queue_copy();
  Event(stream).wait();
  query(stream);
}

}  // namespace mydev
