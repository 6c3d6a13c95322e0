// The devices. They are those of one platform, in one context, so they share buffers and events.
#pragma once

#include <vector>

#include "drivers/opencl/api.h"

namespace opencl {

// Every launch has work-groups of this size. PoCL would compile anew for each other one.
constexpr size_t kGroup = 64;

// Opens at most this many devices, and returns how many.
int open_devices(int most);

// Throws in a forked child, which has none of OpenCL's threads.
Context context();
const std::vector<Device>& devices();

// What the specification leaves optional, and all the devices have.
struct Features {
  bool float64 = true, int64_atomics = true, exact_division = true;
};
const Features& features();

std::string name_of(Device device);
uint64_t memory_of(Device device);
uint64_t largest_buffer_of(Device device);

}  // namespace opencl
