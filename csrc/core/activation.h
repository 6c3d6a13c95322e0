// Note [Nothing registers at load]
// Loading the library must leave the PrivateUse1 slot free, so torch's static registration macros
// are of no use. Files put their registrations in these macros, and activate() runs them.
#pragma once

#include <c10/core/DispatchKey.h>
#include <c10/macros/Macros.h>

#include "core/device.h"

namespace torch {
class Library;
}

namespace mydev {

// Registers the backend with torch, once the driver is open.
void activate();

// Whether some backend has registered itself under PrivateUse1.
bool slot_is_taken();

// The steps of activate(), in order.
enum class Phase {
  kRuntime,
  kKernels,
  // Each of these takes ops that have no kernel by then.
  kPointwise,
  kPackage,
  kBridge
};

bool on_activate(Phase phase, void (*step)());
// A library that lives as long as the process. "_" is the namespace of fallbacks.
torch::Library& make_library(const char* name_space, c10::DispatchKey key);

}  // namespace mydev

#define MYDEV_ON_ACTIVATE(phase) MYDEV_ON_ACTIVATE_(phase, C10_ANONYMOUS_VARIABLE(step))
#define MYDEV_ON_ACTIVATE_(phase, step)                                              \
  static void step();                                                                \
  static const bool C10_CONCATENATE(step, _added) = on_activate(Phase::phase, step); \
  static void step()

// As TORCH_LIBRARY_IMPL(aten, key, m), but deferred.
#define MYDEV_KERNELS(key, m) MYDEV_KERNELS_(key, m, C10_ANONYMOUS_VARIABLE(kernels))
#define MYDEV_KERNELS_(key, m, body)                   \
  static void body(torch::Library& m);                 \
  MYDEV_ON_ACTIVATE(kKernels) {                        \
    body(make_library("aten", c10::DispatchKey::key)); \
  }                                                    \
  static void body(torch::Library& m)
