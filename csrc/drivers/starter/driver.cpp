// The driver to fill in. It works as it is: "device" memory is malloc's, and each slot finishes its
// work before it returns. Each PORT comment marks where a call of your own runtime goes.
// docs/porting.md gives the order, and driver/mydev_driver.h the contract.

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "kernels.h"

using Clock = std::chrono::steady_clock;

// PORT: hold your runtime's queue and event here. MydevBufferImpl is in kernels.h.
struct MydevStreamImpl {};
struct MydevEventImpl {
  std::atomic<Clock::time_point> time;
};

namespace starter {
namespace {

thread_local std::string last_message;

MydevStatus fail(MydevStatus status, std::string message) {
  last_message = std::move(message);
  return status;
}

// ---- Devices ----

MydevStatus init(const MydevRuntime* runtime, int32_t* device_count) {
  *device_count = runtime->requested_devices;  // PORT: open your runtime, and count its devices.
  return MYDEV_OK;
}

const char* last_error() {
  return last_message.c_str();
}

MydevStatus device_info(MydevDevice device, MydevDeviceInfo* info) {
  std::snprintf(info->name, sizeof(info->name), "starter %d", device);  // PORT
  info->total_memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  if (info->size <= offsetof(MydevDeviceInfo, capabilities)) return MYDEV_OK;
  // PORT: change those of info->capabilities that do not hold, such as the dtypes.
  return MYDEV_OK;
}

// ---- Memory and copies ----

MydevStatus buffer_create(MydevDevice, size_t size, MydevBuffer* buffer) {
  void* data = std::aligned_alloc(64, size);  // PORT: allocate on the device.
  if (data == nullptr) {
    return fail(MYDEV_ERROR_OUT_OF_MEMORY, "no room for " + std::to_string(size) + " bytes");
  }
  *buffer = new MydevBufferImpl{static_cast<char*>(data)};
  return MYDEV_OK;
}

void buffer_destroy(MydevBuffer buffer) {
  std::free(buffer->data);  // PORT
  delete buffer;
}

MydevStatus copy_to_device(MydevStream, MydevPtr to, const void* from, size_t size) {
  std::memcpy(address(to), from, size);  // PORT: a blocking copy will do at first.
  return MYDEV_OK;
}

MydevStatus copy_to_host(MydevStream, void* to, MydevPtr from, size_t size) {
  std::memcpy(to, address(from), size);  // PORT
  return MYDEV_OK;
}

MydevStatus copy_on_device(MydevStream, MydevPtr to, MydevPtr from, size_t size) {
  std::memcpy(address(to), address(from), size);  // PORT
  return MYDEV_OK;
}

// ---- Streams and events. While every slot blocks, there is never anything to wait for. ----

MydevStatus stream_create(MydevDevice, int32_t, MydevStream* stream) {
  *stream = new MydevStreamImpl;  // PORT: once work is queued, this and all below.
  return MYDEV_OK;
}

void stream_destroy(MydevStream stream) {
  delete stream;
}

MydevStatus stream_query(MydevStream) {
  return MYDEV_OK;
}

MydevStatus stream_synchronize(MydevStream, uint32_t) {
  return MYDEV_OK;
}

MydevStatus stream_wait_event(MydevStream, MydevEvent) {
  return MYDEV_OK;
}

MydevStatus event_create(MydevDevice, MydevEvent* event) {
  *event = new MydevEventImpl;
  return MYDEV_OK;
}

void event_destroy(MydevEvent event) {
  delete event;
}

MydevStatus event_record(MydevEvent event, MydevStream) {
  event->time = Clock::now();
  return MYDEV_OK;
}

MydevStatus event_query(MydevEvent) {
  return MYDEV_OK;
}

MydevStatus event_synchronize(MydevEvent, uint32_t) {
  return MYDEV_OK;
}

MydevStatus event_elapsed(MydevEvent start, MydevEvent end, double* milliseconds) {
  const Clock::duration elapsed = end->time.load() - start->time.load();
  *milliseconds = std::chrono::duration<double, std::milli>(elapsed).count();
  return MYDEV_OK;
}

// ---- Kernels. Each file of this folder adds its own, with STARTER_KERNEL. ----

MydevKernel kernel_find(MydevDevice, const char* name, MydevDtype dtype) {
  for (const MydevKernelImpl& kernel : kernels()) {
    if (kernel.dtype == dtype && std::strcmp(kernel.name, name) == 0) return &kernel;
  }
  return nullptr;
}

const char* kernel_name(size_t index) {
  return index < kernels().size() ? kernels()[index].name : nullptr;
}

MydevStatus kernel_launch(MydevStream, MydevKernel kernel, const MydevOperand* operands, size_t,
                          const MydevScalar* scalars, size_t) {
  kernel->run(operands, scalars);  // PORT: queue it on the stream.
  return MYDEV_OK;
}

const MydevDriver kDriver = {
    .size = sizeof(MydevDriver),
    .abi_major = MYDEV_ABI_MAJOR,
    .abi_minor = MYDEV_ABI_MINOR,
    .name = "starter",
    .init = init,
    .last_error = last_error,
    .device_info = device_info,
    .buffer_create = buffer_create,
    .buffer_destroy = buffer_destroy,
    .copy_to_device = copy_to_device,
    .copy_to_host = copy_to_host,
    .copy_on_device = copy_on_device,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_query = stream_query,
    .stream_synchronize = stream_synchronize,
    .stream_wait_event = stream_wait_event,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .event_synchronize = event_synchronize,
    .event_elapsed = event_elapsed,
    // If the host can address your memory, buffer_map spares every bridged op its copies.
    .buffer_map = nullptr,
    .pinned_create = nullptr,
    .pinned_destroy = nullptr,
    .fill = nullptr,
    .kernel_find = kernel_find,
    .kernel_launch = kernel_launch,
    .sleep = nullptr,
    .shutdown = nullptr,
    .buffer_wrap = nullptr,
    .kernel_accepts = nullptr,
    .kernel_workspace = nullptr,
    .kernel_name = kernel_name,
    .event_create_untimed = nullptr,
    .memory_free = nullptr,
};

}  // namespace
}  // namespace starter

const MydevDriver* mydev_get_driver() {
  return &starter::kDriver;
}
