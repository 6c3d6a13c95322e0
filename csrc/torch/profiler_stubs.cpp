// Device time for torch.autograd.profiler without Kineto, which puts an event around each op.

#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "core/activation.h"
#include "core/event.h"

namespace mydev {
namespace {

using torch::profiler::impl::ProfilerVoidEventStub;

struct Stubs final : torch::profiler::impl::ProfilerStubs {
  bool enabled() const override { return true; }

  void record(c10::DeviceIndex* device, ProfilerVoidEventStub* event,
              int64_t* cpu_ns) const override {
    if (device != nullptr) *device = current_device();
    if (cpu_ns != nullptr) *cpu_ns = c10::getTime();
    *event = std::make_shared<Event>(current_stream(-1), Event::Timing::kOn);
  }

  // In microseconds.
  float elapsed(const ProfilerVoidEventStub* from, const ProfilerVoidEventStub* to) const override {
    const auto &start = *static_cast<Event*>(from->get()), &end = *static_cast<Event*>(to->get());
    start.wait();
    end.wait();
    return static_cast<float>(start.milliseconds_until(end) * 1e3);
  }

  void onEachDevice(std::function<void(int)> body) const override {
    const c10::DeviceIndex outer = current_device();
    for (c10::DeviceIndex device = 0; device < device_count(); ++device) {
      set_current_device(device);
      body(device);
    }
    set_current_device(outer);
  }

  void synchronize() const override { synchronize_device(-1); }

  // These are for a vendor's own tracing tool, as NVTX is for NVIDIA's. There is none to tell.
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
};

MYDEV_ON_ACTIVATE(kRuntime) {
  torch::profiler::impl::registerPrivateUse1Methods(new Stubs);
}

}  // namespace
}  // namespace mydev
