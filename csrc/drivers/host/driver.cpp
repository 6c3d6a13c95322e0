// The host driver: device memory is host memory, and a stream is a thread.

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <string>
#include <type_traits>

#include "driver/mydev_driver.h"
#include "drivers/host/capacity.h"
#include "drivers/host/failure.h"
#include "drivers/host/kernel_table.h"
#include "drivers/host/memory.h"
#include "drivers/host/parallel.h"
#include "drivers/host/stream.h"

namespace host {
namespace {

thread_local std::string last_message;
// All devices draw on one memory, and the kernel kills a process that takes more.
size_t capacity = 0;
std::atomic<size_t> in_buffers = 0;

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
  } catch (const Failure& failure) {
    last_message = failure.what();
    return failure.status;
  } catch (const std::exception& error) {
    last_message = error.what();
    return MYDEV_ERROR;
  }
}

void init(const MydevRuntime* given, int32_t* device_count) {
  runtime = given;
  capacity = usable_memory();
  choose_kernels();
  *device_count = given->requested_devices;
}

void device_info(MydevDevice, MydevDeviceInfo* info) {
  std::snprintf(info->name, sizeof(info->name), "mydev host (%s)", instruction_set_name());
  info->total_memory = capacity;
  if (info->size <= offsetof(MydevDeviceInfo, capabilities)) return;
  info->capabilities.is_cpu = 1;
}

void buffer_create(MydevDevice, size_t size, MydevBuffer* buffer) {
  if (size > capacity - std::min<size_t>(in_buffers, capacity)) {
    throw Failure(MYDEV_ERROR_OUT_OF_MEMORY,
                  "the devices share the " + std::to_string(capacity >> 20) +
                      " MiB of RAM that this machine or container has, and hold " +
                      std::to_string(in_buffers >> 20) + " MiB of it");
  }
  *buffer = new MydevBufferImpl{map_pages(size), size};
  in_buffers += size;
}

void buffer_wrap(MydevDevice, void* host, size_t size, MydevBuffer* buffer) {
  *buffer = new MydevBufferImpl{static_cast<char*>(host), size, /*is_borrowed=*/true};
}

void buffer_destroy(MydevBuffer buffer) {
  if (!buffer->is_borrowed) {
    unmap_pages(buffer->data, buffer->size);
    in_buffers -= buffer->size;
  }
  delete buffer;
}

void buffer_map(MydevBuffer buffer, void** host) {
  *host = buffer->data;
}

void pinned_create(size_t size, void** host) {
  *host = map_pages(size);
}

void copy_to_device(MydevStream stream, MydevPtr to, const void* from, size_t size) {
  transfer(stream, Direction::kToDevice, address(to), from, size);
}

void copy_to_host(MydevStream stream, void* to, MydevPtr from, size_t size) {
  transfer(stream, Direction::kToHost, to, address(from), size);
}

void copy_on_device(MydevStream stream, MydevPtr to, MydevPtr from, size_t size) {
  stream->queue->submit(cost_of(size), [=] { copy_bytes(address(to), address(from), size); });
}

void fill(MydevStream stream, MydevPtr to, const void* pattern, size_t size, size_t count) {
  std::array<char, 16> kept{};
  std::memcpy(kept.data(), pattern, size);
  stream->queue->submit(cost_of(size * count),
                        [=] { fill_bytes(address(to), kept.data(), size, count); });
}

void stream_create(MydevDevice device, int32_t, MydevStream* stream) {
  *stream = new MydevStreamImpl(device);
}

bool stream_synchronize(MydevStream stream, uint32_t timeout_ms) {
  Queue& queue = *stream->queue;
  if (!queue.wait(queue.last_ticket(), std::chrono::milliseconds(timeout_ms))) return false;
  queue.report_failure();
  return true;
}

bool stream_query(MydevStream stream) {
  const bool done = stream->queue->is_done(stream->queue->last_ticket());
  stream->queue->report_failure();
  return done;
}

void stream_wait_event(MydevStream stream, MydevEvent event) {
  const MydevEventImpl::Mark mark = event->latest();
  if (mark.is_done() || mark.queue == stream->queue) return;
  stream->queue->submit(Queue::Cost::kBlocking,
                        [=] { stream->queue->block_on(*mark.queue, mark.ticket); });
}

void sleep(MydevStream stream, uint64_t nanoseconds) {
  stream->queue->submit(Queue::Cost::kBlocking, [=] {
    stream->queue->block_until(Clock::now() + std::chrono::nanoseconds(nanoseconds));
  });
}

void event_create(MydevDevice, MydevEvent* event) {
  *event = new MydevEventImpl;
}

void event_record(MydevEvent event, MydevStream stream) {
  event->record(stream);
}

bool event_query(MydevEvent event) {
  return event->latest().is_done();
}

bool event_synchronize(MydevEvent event, uint32_t timeout_ms) {
  const MydevEventImpl::Mark mark = event->latest();
  return mark.is_done() || mark.queue->wait(mark.ticket, std::chrono::milliseconds(timeout_ms));
}

void event_elapsed(MydevEvent start, MydevEvent end, double* milliseconds) {
  const Clock::duration elapsed = *end->latest().time - *start->latest().time;
  *milliseconds = std::chrono::duration<double, std::milli>(elapsed).count();
}

int kernel_accepts(MydevDevice, MydevKernel kernel, const MydevOperand* operands, size_t,
                   const MydevScalar* scalars, size_t) {
  return accepts(kernel, operands, scalars);
}

void launch_in_chain(MydevStream stream, MydevKernel kernel, Arguments& arguments) {
  const std::lock_guard lock(stream->chain_mutex);
  const auto add = [&] { return stream->chain.lock()->add(kernel, arguments); };
  if (stream->queue->extend(stream->chain_ticket, add)) return;
  size_t bytes = 0;
  for (size_t i = 0; i < arguments.scalars.size(); ++i) {
    bytes += arguments.operands[i].sizes[0] * sizeof(float);
  }
  const auto chain = std::make_shared<Chain>();
  chain->add(kernel, arguments);
  stream->chain = chain;
  stream->chain_ticket = stream->queue->submit(cost_of(bytes), [chain] { chain->run(); });
}

void kernel_launch(MydevStream stream, MydevKernel kernel, const MydevOperand* operands,
                   size_t operand_count, const MydevScalar* scalars, size_t scalar_count) {
  Arguments arguments{std::vector<Operand>(operand_count), {scalars, scalars + scalar_count}};
  for (size_t i = 0; i < operand_count; ++i) {
    const MydevOperand& given = operands[i];
    if (given.dtype == MYDEV_ABSENT) continue;
    arguments.operands[i] = {address(given.data), given.dtype, Dims(given.sizes, given.ndim),
                             Dims(given.strides, given.ndim)};
  }
  if (kernel->run_part != nullptr) return launch_in_chain(stream, kernel, arguments);
  size_t bytes = 0;
  for (Operand& operand : arguments.operands) {
    size_t size = sizeof(float);
    for (const int64_t length : operand.sizes) size *= length;
    bytes = std::max(bytes, size);
  }
  stream->queue->submit(cost_of(bytes),
                        [kernel, arguments = std::move(arguments)] { kernel->run(arguments); });
}

const MydevDriver kDriver = {
    .size = sizeof(MydevDriver),
    .abi_major = MYDEV_ABI_MAJOR,
    .abi_minor = MYDEV_ABI_MINOR,
    .name = "host",
    .init = slot<init>,
    .last_error = [] { return last_message.c_str(); },
    .device_info = slot<device_info>,
    .buffer_create = slot<buffer_create>,
    .buffer_destroy = buffer_destroy,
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
    .buffer_map = slot<buffer_map>,
    .pinned_create = slot<pinned_create>,
    .pinned_destroy = unmap_pages,
    .fill = slot<fill>,
    .kernel_find = [](MydevDevice, const char* name,
                      MydevDtype dtype) { return find_kernel(name, dtype); },
    .kernel_launch = slot<kernel_launch>,
    .sleep = slot<sleep>,
    .shutdown = stop_all_streams,
    .buffer_wrap = slot<buffer_wrap>,
    .kernel_accepts = kernel_accepts,
    .kernel_workspace = nullptr,
    .kernel_name = nullptr,
    .event_create_untimed = nullptr,
    .memory_free = nullptr,
};

}  // namespace
}  // namespace host

const MydevDriver* mydev_get_driver() {
  return &host::kDriver;
}
