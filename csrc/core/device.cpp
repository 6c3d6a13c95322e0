#include "core/device.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <bit>
#include <cstdlib>
#include <vector>

#include "core/fault.h"
#include "core/stand_in.h"
#include "driver/loader.h"

namespace mydev {
namespace {

MydevDriver table{};
MydevRuntime runtime{};
Settings& in_force = *new Settings;  // Other threads may launch while the process exits.
c10::DeviceIndex count = 0;
MydevDeviceInfo infos[kMaxDevices];
std::atomic<bool> used = false;
std::string& why_no_device = *new std::string;
bool forked = false;
bool bad_fork = false;
thread_local c10::DeviceIndex current = 0;
thread_local uint64_t failures_thrown = 0;

void parallel_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                  void* context) {
  // This entry point, unlike at::parallel_for, is not inline: it runs on torch's own OpenMP
  // library whatever compiled this file.
  torch_parallel_for(begin, end, grain, body, context);
}

// Every op calls driver() and resolve() several times, so their rare work is kept out of them.
[[gnu::noinline]] void start_using() {
  TORCH_CHECK(count != 0, why_no_device);
  TORCH_CHECK(!bad_fork, "Cannot re-initialize ", shown_name("CUDA"),
              " in forked subprocess: the parent used the device before "
              "it forked. To use ",
              backend_name(), " with multiprocessing, use the 'spawn' start method");
  used = true;
  // OpenMP's threads do not survive a fork, and a parallel op would wait for them for ever.
  if (forked) at::set_num_threads(1);
}

[[noreturn, gnu::noinline]] void throw_invalid_ordinal(int device) {
  TORCH_CHECK(count != 0, why_no_device);
  TORCH_CHECK(false, backend_name(), ": invalid device ordinal ", device, "; the devices are 0 to ",
              count - 1, " (MYDEV_DEVICE_COUNT sets how many)");
}

}  // namespace

void open_driver(const Settings& settings) {
  const MydevDriver opened = load_driver(settings.driver_path);
  const auto check_start = [&](MydevStatus status) {
    TORCH_CHECK(status == MYDEV_OK, settings.name, ": the driver ", opened.name,
                " can't start: ", opened.last_error());
  };
  runtime = {sizeof(runtime), settings.device_count, settings.link_bandwidth, parallel_for,
             at::get_num_threads};
  int32_t offered = 0;
  check_start(opened.init(&runtime, &offered));
  TORCH_CHECK(offered >= 0 && offered <= kMaxDevices, settings.name, ": the driver ", opened.name,
              " offers ", offered, " devices; it must be 0 to ", kMaxDevices);
  if (offered == 0) {
    const char* const reason = opened.last_error();
    why_no_device =
        c10::str("No ", settings.name, " devices are available: the driver ", opened.name,
                 " found none", reason && *reason ? c10::str(". ", reason) : "");
  }
  for (int device = 0; device < offered; ++device) {
    MydevDeviceInfo& info = infos[device];
    info.size = sizeof(info);
    constexpr uint64_t kAll = ~uint64_t{0};
    info.capabilities = {
        .dtypes = kAll, .largest_buffer = kAll, .alignment = 512, .peers = kAll, .is_cpu = 0};
    check_start(opened.device_info(device, &info));
    info.name[sizeof(info.name) - 1] = '\0';
    const uint64_t alignment = info.capabilities.alignment;
    TORCH_CHECK(std::has_single_bit(alignment) && alignment <= 2 << 20, settings.name,
                ": the driver ", opened.name, " asks for an alignment of ", alignment,
                "; it must be a power of two, up to 2 MiB");
    if (settings.memory != 0) info.total_memory = settings.memory;
  }

  table = opened;
  in_force = settings;
  count = static_cast<c10::DeviceIndex>(offered);
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    bad_fork = used;
  });
  // Exit handlers run newest first, so queued kernels stop while torch's threads still exist.
  std::atexit([] {
    if (table.shutdown != nullptr && !bad_fork) table.shutdown();
  });
}

const Settings& settings() {
  return in_force;
}

const MydevDriver& driver() {
  if (bad_fork || !used.load(std::memory_order_relaxed)) [[unlikely]]
    start_using();
  return table;
}

const MydevDriver& driver_table() {
  return table;
}

bool device_was_used() {
  return used;
}

bool in_bad_fork() {
  return bad_fork;
}

uint64_t driver_failures() {
  return failures_thrown;
}

void throw_driver_error(MydevStatus status) {
  ++failures_thrown;
  const char* message = table.last_error();
  if (status == MYDEV_ERROR_PERMANENT) {
    set_fault(c10::str(backend_name(), ": the driver ", table.name, " failed: ", message,
                       ". The device can't be used again in this process."));
    throw_if_faulted();
  }
  TORCH_CHECK_INDEX(status != MYDEV_ERROR_INDEX, message);
  TORCH_CHECK_WITH(OutOfMemoryError, status != MYDEV_ERROR_OUT_OF_MEMORY, backend_name(),
                   " out of memory: ", message);
  TORCH_CHECK(false, backend_name(), ": the driver ", table.name, " failed: ", message);
}

const std::string& driver_name() {
  static const std::string name = table.name;
  return name;
}

bool driver_maps_memory() {
  return table.buffer_map != nullptr;
}

c10::DeviceIndex device_count() noexcept {
  return count;
}

const MydevDeviceInfo& device_info(c10::DeviceIndex device) {
  return infos[resolve(device)];
}

c10::DeviceIndex current_device() noexcept {
  return current;
}

void set_current_device(c10::DeviceIndex device) {
  current = resolve(device);
}

c10::DeviceIndex resolve(c10::DeviceIndex device) {
  if (device == -1) device = current;
  if (device < 0 || device >= count) throw_invalid_ordinal(device);
  return device;
}

c10::DeviceIndex resolve(std::optional<c10::Device> device) {
  if (!device) return resolve(c10::DeviceIndex{-1});
  TORCH_CHECK(device->type() == kDeviceType, "Expected a ", backend_name(),
              " device, but got: ", *device);
  return resolve(device->index());
}

}  // namespace mydev
