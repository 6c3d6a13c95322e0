// A driver's permanent error, or a failed assert in a GPU's kernel, ends all use of the device in
// that process.
#pragma once

#include <string>

namespace mydev {

// From now on, every launch and every wait throws c10::AcceleratorError with this message.
void set_fault(std::string message);
// Returns whether there was one. No GPU can do this, but the next test needs a working device.
bool clear_fault();
void throw_if_faulted();

}  // namespace mydev
