#pragma once

#include <string>

#include "driver/mydev_driver.h"

namespace mydev {

// Opens a driver library and returns its table, checked and widened to this runtime's version.
// Throws std::runtime_error, naming the path and the fault.
MydevDriver load_driver(const std::string& path);

}  // namespace mydev
