#pragma once

#include <stdexcept>
#include <string>

#include "driver/mydev_driver.h"

namespace host {

// Inside the driver an error is an exception. driver.cpp turns it into a status at the ABI.
struct Failure : std::runtime_error {
  Failure(MydevStatus status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  MydevStatus status;
};

}  // namespace host
