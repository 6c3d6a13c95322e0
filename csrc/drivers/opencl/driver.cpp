// The OpenCL driver: real buffers, queues and events, and no mapping into the host.

#include <algorithm>
#include <cstdio>
#include <type_traits>

#include "drivers/opencl/kernel_table.h"

namespace opencl {
namespace {

thread_local std::string last_message;

// Makes a slot of a function that throws. One that returns bool says whether work is done.
template <auto function, class... Parameters>
MydevStatus slot(Parameters... arguments) {
  try {
    if constexpr (std::is_void_v<decltype(function(arguments...))>) {
      function(arguments...);
      return MYDEV_OK;
    } else {
      return function(arguments...) ? MYDEV_OK : MYDEV_NOT_READY;
    }
  } catch (const std::exception& error) {
    last_message = error.what();
    const auto* failure = dynamic_cast<const Failure*>(&error);
    return failure ? failure->status : MYDEV_ERROR;
  }
}

void init(const MydevRuntime* runtime, int32_t* device_count) {
  *device_count = open_devices(runtime->requested_devices);
  if (*device_count != 0) return;
  last_message =
      "Install your device's driver for OpenCL 1.2, or one for the CPU: "
      "apt install pocl-opencl-icd ocl-icd-libopencl1";
}

void device_info(MydevDevice device, MydevDeviceInfo* info) {
  std::snprintf(info->name, sizeof(info->name), "%s", name_of(devices().at(device)).c_str());
  info->total_memory = memory_of(devices().at(device));
  if (info->size <= offsetof(MydevDeviceInfo, capabilities)) return;
  info->capabilities.largest_buffer = largest_buffer_of(devices().at(device));
}

void buffer_create(MydevDevice, size_t size, MydevBuffer* buffer) {
  *buffer = new MydevBufferImpl(size);
}

// OpenCL refuses to move no bytes.

void copy_to_device(MydevStream stream, MydevPtr to, const void* from, size_t size) {
  if (size == 0) return;
  stream->enqueue("clEnqueueWriteBuffer", {to.buffer}, cl.EnqueueWriteBuffer, to.buffer->memory,
                  false, to.offset, size, from);
}

void copy_to_host(MydevStream stream, void* to, MydevPtr from, size_t size) {
  if (size == 0) return;
  stream->enqueue("clEnqueueReadBuffer", {from.buffer}, cl.EnqueueReadBuffer, from.buffer->memory,
                  false, from.offset, size, to);
}

void copy_on_device(MydevStream stream, MydevPtr to, MydevPtr from, size_t size) {
  if (size == 0) return;
  stream->enqueue("clEnqueueCopyBuffer", {from.buffer, to.buffer}, cl.EnqueueCopyBuffer,
                  from.buffer->memory, to.buffer->memory, from.offset, to.offset, size);
}

void fill(MydevStream stream, MydevPtr to, const void* pattern, size_t size, size_t count) {
  if (count == 0) return;
  stream->enqueue("clEnqueueFillBuffer", {to.buffer}, cl.EnqueueFillBuffer, to.buffer->memory,
                  pattern, size, to.offset, size * count);
}

void stream_create(MydevDevice device, int32_t, MydevStream* stream) {
  *stream = new MydevStreamImpl(device);
}

bool stream_query(MydevStream stream) {
  return stream->is_done();
}

// OpenCL has no wait with a time limit, so Ctrl-C comes through once the work is done.
void stream_synchronize(MydevStream stream, uint32_t) {
  stream->finish();
  stream->is_done();
}

void stream_wait_event(MydevStream stream, MydevEvent event) {
  stream->wait_for(event->latest());
}

void event_create(MydevDevice, MydevEvent* event) {
  *event = new MydevEventImpl;
}

void event_record(MydevEvent event, MydevStream stream) {
  event->record(stream);
}

bool event_query(MydevEvent event) {
  return is_done(event->latest());
}

void event_synchronize(MydevEvent event, uint32_t) {
  wait(event->latest());
}

void event_elapsed(MydevEvent start, MydevEvent end, double* milliseconds) {
  const int64_t elapsed = end_nanoseconds(end->latest()) - end_nanoseconds(start->latest());
  *milliseconds = elapsed / 1e6;
}

Call call_of(MydevKernel kernel, const MydevOperand* operands, size_t operand_count,
             const MydevScalar* scalars, size_t scalar_count) {
  return {nullptr,
          kernel->dtype,
          {operands, operands + operand_count},
          {scalars, scalars + scalar_count}};
}

int kernel_accepts(MydevDevice, MydevKernel kernel, const MydevOperand* operands,
                   size_t operand_count, const MydevScalar*, size_t) {
  return operand_count + (kernel->workspace != nullptr) <= kMostOperands &&
         std::all_of(operands, operands + operand_count, Operand::can_describe);
}

size_t kernel_workspace(MydevDevice, MydevKernel kernel, const MydevOperand* operands,
                        size_t operand_count, const MydevScalar* scalars, size_t scalar_count) {
  if (kernel->workspace == nullptr) return 0;
  return kernel->workspace(call_of(kernel, operands, operand_count, scalars, scalar_count));
}

void kernel_launch(MydevStream stream, MydevKernel kernel, const MydevOperand* operands,
                   size_t operand_count, const MydevScalar* scalars, size_t scalar_count) {
  const bool has_workspace = kernel->workspace != nullptr;
  Call call = call_of(kernel, operands, operand_count - has_workspace, scalars, scalar_count);
  call.stream = stream;
  if (has_workspace) call.workspace = operands[operand_count - 1].data;
  kernel->launch(call);
}

const MydevDriver kDriver = {
    .size = sizeof(MydevDriver),
    .abi_major = MYDEV_ABI_MAJOR,
    .abi_minor = MYDEV_ABI_MINOR,
    .name = "opencl",
    .init = slot<init>,
    .last_error = [] { return last_message.c_str(); },
    .device_info = slot<device_info>,
    .buffer_create = slot<buffer_create>,
    .buffer_destroy = [](MydevBuffer buffer) { delete buffer; },
    .copy_to_device = slot<copy_to_device>,
    .copy_to_host = slot<copy_to_host>,
    .copy_on_device = slot<copy_on_device>,
    .stream_create = slot<stream_create>,
    .stream_destroy = [](MydevStream stream) { delete stream; },
    .stream_query = slot<stream_query>,
    .stream_synchronize = slot<stream_synchronize>,
    .stream_wait_event = slot<stream_wait_event>,
    .event_create = slot<event_create>,
    .event_destroy = [](MydevEvent event) { delete event; },
    .event_record = slot<event_record>,
    .event_query = slot<event_query>,
    .event_synchronize = slot<event_synchronize>,
    .event_elapsed = slot<event_elapsed>,
    .buffer_map = nullptr,
    .pinned_create = nullptr,
    .pinned_destroy = nullptr,
    .fill = slot<fill>,
    .kernel_find = [](MydevDevice, const char* name,
                      MydevDtype dtype) { return find_kernel(name, dtype); },
    .kernel_launch = slot<kernel_launch>,
    .sleep = nullptr,
    .shutdown = [] { slot<finish_all_streams>(); },
    .buffer_wrap = nullptr,
    .kernel_accepts = kernel_accepts,
    .kernel_workspace = kernel_workspace,
    .kernel_name = kernel_name,
    .event_create_untimed = nullptr,
    .memory_free = nullptr,
};

}  // namespace
}  // namespace opencl

const MydevDriver* mydev_get_driver() {
  return &opencl::kDriver;
}
