#include "memory/segment.h"

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "core/stand_in.h"
#include "memory/policy.h"

namespace mydev {
namespace {

std::atomic<uint64_t> segments_made = 0;
std::mutex segments_mutex;
using Segments = std::map<const char*, const Segment*, std::greater<>>;
// Never destroyed, since tensors may outlive static objects.
auto& by_address = *new Segments;
auto& stand_ins = *new Segments;

const Segment* find_in(const Segments& segments, const char* first, size_t size) {
  const auto below = segments.lower_bound(first);
  const bool holds = below != segments.end() && first + size <= below->first + below->second->size;
  return holds ? below->second : nullptr;
}

void* reserve_addresses(size_t size, int protection) {
  void* range = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, range != MAP_FAILED, backend_name(),
                   " out of memory: the operating system refused addresses for ", size, " bytes");
  return range;
}

}  // namespace

c10::DataPtr lazy_pages(size_t size) {
  void* pages = reserve_addresses(size, PROT_READ | PROT_WRITE);
  madvise(pages, size, MADV_NOHUGEPAGE);
  return c10::InefficientStdFunctionContext::makeDataPtr(
      pages, [size](void* pages) { munmap(pages, size); }, c10::DeviceType::CPU);
}

std::unique_ptr<Segment> Segment::create(c10::DeviceIndex device, size_t size) {
  return create(device, size, /*is_lazy=*/is_dry_run);
}

std::unique_ptr<Segment> Segment::expandable(c10::DeviceIndex device, size_t size,
                                             size_t page_size) {
  std::unique_ptr<Segment> segment = create(device, size, /*is_lazy=*/true);
  TORCH_CHECK(segment, backend_name(), ": no expandable segment: ", driver().last_error());
  segment->page_size = page_size;
  segment->is_reserved.resize(size / page_size);
  return segment;
}

void Segment::give_up_ram(size_t offset, size_t length) const {
  const size_t page = sysconf(_SC_PAGESIZE), begin = round_up(offset, page);
  madvise(static_cast<char*>(pages_.get()) + begin, (offset + length - begin) / page * page,
          MADV_DONTNEED);
}

std::unique_ptr<Segment> Segment::create(c10::DeviceIndex device, size_t size, bool is_lazy) {
  std::unique_ptr<Segment> segment(new Segment);
  segment->device = device;
  segment->serial = ++segments_made;
  segment->size = size;

  if (is_lazy) segment->pages_ = lazy_pages(size);
  const MydevStatus status =
      is_lazy ? driver().buffer_wrap(device, segment->pages_.get(), size, &segment->buffer)
              : driver().buffer_create(device, size, &segment->buffer);
  if (status == MYDEV_ERROR_OUT_OF_MEMORY) return nullptr;
  check(status);
  segment->map();

  segment->address = static_cast<char*>(reserve_addresses(size, PROT_NONE));
  const std::lock_guard lock(segments_mutex);
  by_address.emplace(segment->address, segment.get());
  return segment;
}

std::unique_ptr<Segment> Segment::stand_in(c10::DeviceIndex device, char* address,
                                           c10::Storage shared) {
  std::unique_ptr<Segment> segment(new Segment);
  segment->device = device;
  segment->size = shared.nbytes();
  check(driver().buffer_wrap(device, shared.mutable_data(), shared.nbytes(), &segment->buffer));
  segment->map();
  segment->shared = std::move(shared);
  segment->address = address;
  const std::lock_guard lock(segments_mutex);
  stand_ins.emplace(address, segment.get());
  return segment;
}

void Segment::withdraw() {
  const std::lock_guard lock(segments_mutex);
  stand_ins.erase(std::exchange(address, nullptr));
}

void Segment::map() {
  if (driver().buffer_map == nullptr) return;
  void* mapped = nullptr;
  check(driver().buffer_map(buffer, &mapped));
  host = static_cast<char*>(mapped);
}

Segment::~Segment() {
  if (address != nullptr) {
    const std::lock_guard lock(segments_mutex);
    by_address.erase(address);
    munmap(address, size);
  }
  if (buffer != nullptr) driver().buffer_destroy(buffer);
}

Place locate(const void* address, size_t size) {
  driver();  // Throws in a forked child, where the lock may be held for good.
  const char* first = static_cast<const char*>(address);
  const std::lock_guard lock(segments_mutex);
  const Segment* segment = find_in(stand_ins, first, size);
  if (segment == nullptr) segment = find_in(by_address, first, size);
  TORCH_CHECK(segment != nullptr, backend_name(), ": the ", size, " bytes at ", address,
              " are not device memory; was the tensor's storage freed or resized?");
  return {segment, static_cast<size_t>(first - segment->address)};
}

void for_each_segment(c10::function_ref<void(const Segment&)> visit) {
  const std::lock_guard lock(segments_mutex);
  for (const auto& [address, segment] : by_address) visit(*segment);
}

}  // namespace mydev
