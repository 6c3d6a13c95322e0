// What a device can do, in torch's terms.
#pragma once

#include <c10/core/ScalarType.h>

#include "core/device.h"

namespace mydev {

// MYDEV_ABSENT if the driver's version of the ABI has no such dtype.
MydevDtype abi_dtype(c10::ScalarType dtype);

bool has_dtype(c10::DeviceIndex device, c10::ScalarType dtype);
// Throws a TypeError that lists the device's dtypes.
void check_dtype(c10::DeviceIndex device, c10::ScalarType dtype);

bool can_reach_peer(c10::DeviceIndex from, c10::DeviceIndex to);

// Null if the driver has none. Asking does not count as using the device.
MydevKernel find_kernel(c10::DeviceIndex device, const char* name, c10::ScalarType dtype);
// For any device and dtype.
bool driver_has_kernel(const char* name);
// Those that the driver lists.
std::vector<std::string> kernel_names();

}  // namespace mydev
