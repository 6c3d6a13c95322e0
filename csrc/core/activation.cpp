#include "core/activation.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>

namespace mydev {
namespace {

std::multimap<Phase, void (*)()>& steps() {
  static std::multimap<Phase, void (*)()> all;
  return all;
}

}  // namespace

bool on_activate(Phase phase, void (*step)()) {
  steps().emplace(phase, step);
  return true;
}

torch::Library& make_library(const char* name_space, c10::DispatchKey key) {
  static auto& libraries = *new std::deque<torch::Library>;
  return libraries.emplace_back(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

bool slot_is_taken() {
  return at::isPrivateUse1HooksRegistered() || c10::impl::hasDeviceGuardImpl(kDeviceType);
}

void activate() {
  TORCH_CHECK(!slot_is_taken(), "mydev: the PrivateUse1 slot is taken");
  for (const auto& [phase, step] : steps()) step();
}

}  // namespace mydev
