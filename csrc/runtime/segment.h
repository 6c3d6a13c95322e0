// Note [Opaque pointers]
// torch wants a data pointer that it can add offsets to, and a driver has only handles. So each
// buffer gets a range of addresses that is reserved but inaccessible. Host code that reads a device
// pointer faults, as it does on a GPU, and an address still tells its buffer and offset.
#pragma once

#include <memory>

#include "runtime/device.h"

namespace mydev {

// One buffer of the driver, with its range of opaque addresses.
class Segment {
 public:
  // Returns null if the driver is out of memory.
  static std::unique_ptr<Segment> create(c10::DeviceIndex device, size_t size);
  Segment(const Segment&) = delete;
  ~Segment();

  c10::DeviceIndex device = 0;
  size_t size = 0;
  MydevBuffer buffer = nullptr;
  char* address = nullptr;
  char* host = nullptr;  // Null if the driver does not map.

 private:
  Segment() = default;
};

// Where an opaque pointer points.
struct Place {
  const Segment* segment;
  size_t offset;

  MydevPtr for_driver() const { return {segment->buffer, offset}; }
  char* on_host() const { return segment->host + offset; }
};

// Throws unless [address, address + size) is device memory.
Place locate(const void* address, size_t size);

}  // namespace mydev
