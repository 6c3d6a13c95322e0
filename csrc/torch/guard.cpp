// How torch's device-generic code (DeviceGuard, torch.Stream, torch.Event, the autograd engine)
// reaches devices, streams and events.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "core/activation.h"
#include "core/capabilities.h"
#include "core/capture.h"
#include "core/event.h"
#include "core/host_wait.h"
#include "memory/allocator.h"

namespace mydev {
namespace {

// torch keeps an event as a void*, which is null until it is first recorded.
const Event& as_event(void* event) {
  return *static_cast<Event*>(event);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::DeviceCapability getDeviceCapability(c10::Device device) const override {
    c10::DeviceCapability capability;
    for (int dtype = 0; dtype < c10::NumScalarTypes; ++dtype) {
      if (has_dtype(device.index(), c10::ScalarType(dtype))) continue;
      capability.capability_data.capability_bits &= ~(uint64_t{1} << dtype);
    }
    return capability;
  }

  c10::Device getDevice() const override { return {kDeviceType, current_device()}; }
  void setDevice(c10::Device device) const override { set_current_device(resolve(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < device_count()) set_current_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize_device(device); }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return default_stream(device.index());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return stream_from_pool(device.index(), high_priority);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return stream_from_pool(device.index(), priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = current_stream(stream.device_index());
    set_current_stream(stream);
    return previous;
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return handle_of(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    forbid_in_capture(stream, "Stream.query()");
    return query(stream);
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return Capture::of(stream) != nullptr;
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator()->recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (*event == nullptr) {
      const bool is_timed = flag == c10::EventFlag::BACKEND_DEFAULT;
      *event = new Event(stream, is_timed ? Event::Timing::kOn : Event::Timing::kOff);
    } else {
      static_cast<Event*>(*event)->record(stream);
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) as_event(event).block(stream);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || as_event(event).query();
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) as_event(event).synchronize();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start != nullptr && end != nullptr,
                "Both events must be recorded before calculating elapsed time.");
    return as_event(start).milliseconds_until(as_event(end));
  }
};

MYDEV_ON_ACTIVATE(kRuntime) {
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
}

}  // namespace
}  // namespace mydev
