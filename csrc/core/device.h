// The open driver, its devices, and this thread's current one.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "driver/mydev_driver.h"

namespace mydev {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

enum class Fallback { kAllow, kWarn, kError };

struct Settings {
  std::string name;  // Of the device type, as in torch.device(name).
  std::string driver_path;
  int device_count = 0;
  uint64_t memory = 0;        // Bytes per device; 0 leaves it to the driver.
  double link_bandwidth = 0;  // Bytes per second; 0 is no limit.
  Fallback fallback = Fallback::kAllow;
  std::vector<std::string> forced_fallbacks;  // Globs of ops' names.
};

// Throws if the driver is unfit, and then leaves nothing changed.
void open_driver(const Settings& settings);
const Settings& settings();
inline const std::string& backend_name() {
  return settings().name;
}

// Marks the device as used, and throws in a process that was forked after it was.
const MydevDriver& driver();
// The same, for a question that is no use of the device.
const MydevDriver& driver_table();
bool device_was_used();
// Destructors ask this first: a forked child has the parent's locks, but not its threads.
bool in_bad_fork();

// Throws the driver's last error as the exception that suits the status.
[[noreturn]] void throw_driver_error(MydevStatus status);

// How often this thread has done so.
uint64_t driver_failures();

// Returns false for MYDEV_NOT_READY, and throws for a failure.
inline bool check(MydevStatus status) {
  if (status != MYDEV_OK && status != MYDEV_NOT_READY) throw_driver_error(status);
  return status == MYDEV_OK;
}

const std::string& driver_name();
bool driver_maps_memory();
c10::DeviceIndex device_count() noexcept;
// total_memory is the user's setting, if there is one, even where the driver has less.
const MydevDeviceInfo& device_info(c10::DeviceIndex device);

c10::DeviceIndex current_device() noexcept;
void set_current_device(c10::DeviceIndex device);

// Turns -1 into the current device, and throws for an index out of range.
c10::DeviceIndex resolve(c10::DeviceIndex device);
c10::DeviceIndex resolve(std::optional<c10::Device> device);

}  // namespace mydev
