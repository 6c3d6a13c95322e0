// Note [Opaque pointers]
// torch wants a data pointer that it can add offsets to, and a driver has only handles. So each
// buffer gets a range of addresses that is reserved but inaccessible. Host code that reads a device
// pointer faults, as it does on a GPU, and an address still tells its buffer and offset.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#include "core/device.h"

namespace mydev {

// One buffer of the driver, with its range of opaque addresses.
class Segment {
 public:
  // Returns null if the driver is out of memory.
  static std::unique_ptr<Segment> create(c10::DeviceIndex device, size_t size);
  // One that takes RAM only where it is written. See Note [Expandable segments].
  static std::unique_ptr<Segment> expandable(c10::DeviceIndex device, size_t size,
                                             size_t page_size);
  // A buffer on shared host memory, which stands in for the memory at `address` until withdraw().
  // See Note [Sharing between processes].
  static std::unique_ptr<Segment> stand_in(c10::DeviceIndex device, char* address,
                                           c10::Storage shared);
  void withdraw();
  // Of an expandable segment, or of any in a dry run. Those bytes are lost.
  void give_up_ram(size_t offset, size_t length) const;
  Segment(const Segment&) = delete;
  ~Segment();

  c10::DeviceIndex device = 0;
  uint64_t serial = 0;  // Counts the process's segments.
  size_t size = 0;
  MydevBuffer buffer = nullptr;
  char* address = nullptr;
  char* host = nullptr;  // Null if the driver does not map.
  c10::Storage shared;   // Of a stand-in.
  size_t page_size = 0;  // Of an expandable one, and for each of its pages:
  mutable std::vector<bool> is_reserved;

 private:
  Segment() = default;
  static std::unique_ptr<Segment> create(c10::DeviceIndex device, size_t size, bool is_lazy);
  void map();

  c10::DataPtr pages_;  // What a lazy one's buffer is made on.
};

// Host memory that reads as zeros, and takes RAM only where it is written. Throws.
c10::DataPtr lazy_pages(size_t size);

// Where an opaque pointer points.
struct Place {
  const Segment* segment;
  size_t offset;

  MydevPtr for_driver() const { return {segment->buffer, offset}; }
  char* on_host() const { return segment->host + offset; }
};

// Throws unless [address, address + size) is device memory.
Place locate(const void* address, size_t size);

// Stand-ins are not among them. It holds a lock that making and destroying a segment takes.
void for_each_segment(c10::function_ref<void(const Segment&)> visit);

}  // namespace mydev
