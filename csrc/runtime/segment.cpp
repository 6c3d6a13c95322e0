#include "runtime/segment.h"

#include <c10/util/Exception.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace mydev {
namespace {

std::mutex mutex;
// Never destroyed, since tensors may outlive static objects.
auto& by_address = *new std::map<const char*, const Segment*, std::greater<>>;

}  // namespace

std::unique_ptr<Segment> Segment::create(c10::DeviceIndex device, size_t size) {
  std::unique_ptr<Segment> segment(new Segment);
  segment->device = device;
  segment->size = size;

  const MydevStatus status = driver().buffer_create(device, size, &segment->buffer);
  if (status == MYDEV_ERROR_OUT_OF_MEMORY) return nullptr;
  check(status);
  if (driver().buffer_map != nullptr) {
    void* host = nullptr;
    check(driver().buffer_map(segment->buffer, &host));
    segment->host = static_cast<char*>(host);
  }

  void* range = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  segment->address = static_cast<char*>(range);
  const std::lock_guard lock(mutex);
  by_address.emplace(segment->address, segment.get());
  return segment;
}

Segment::~Segment() {
  if (address != nullptr) {
    const std::lock_guard lock(mutex);
    by_address.erase(address);
    munmap(address, size);
  }
  if (buffer != nullptr) driver().buffer_destroy(buffer);
}

Place locate(const void* address, size_t size) {
  driver();  // Throws in a forked child, where the lock may be held for good.
  const char* first = static_cast<const char*>(address);
  const std::lock_guard lock(mutex);
  const auto below = by_address.lower_bound(first);
  TORCH_CHECK(below != by_address.end() && first + size <= below->first + below->second->size,
              "mydev: the ", size, " bytes at ", address,
              " are not device memory; was the tensor's storage freed or resized?");
  return {below->second, static_cast<size_t>(first - below->first)};
}

}  // namespace mydev
