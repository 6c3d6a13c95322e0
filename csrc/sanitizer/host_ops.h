// Seeing the CPU's own ops, which pass no launch point.
#pragma once

#include <memory>
#include <string>

#include "runtime/launch.h"

namespace mydev::sanitizer {

// It may throw, which refuses the op.
using CheckHostAccess = void (*)(const std::string& op, const Region& region, bool writes);

// While the result lives, each op on every thread first has its CPU tensors checked.
std::shared_ptr<void> watch_host_ops(CheckHostAccess check);

}  // namespace mydev::sanitizer
