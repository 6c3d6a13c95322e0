#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "core/activation.h"
#include "core/capabilities.h"
#include "core/capture.h"
#include "core/exit.h"
#include "core/host_wait.h"
#include "core/stream.h"
#include "memory/sharing.h"
#include "python/bindings.h"
#include "tools/launch_log.h"
#include "tools/op_stack.h"
#include "torch/engine.h"
#include "torch/generator.h"

namespace mydev {
namespace {

void bind_device(py::module_& m) {
  m.def("slot_is_taken", slot_is_taken);
  m.def("autograd_engine_has_started", autograd_engine_has_started);
  m.def("open_driver",
        [](std::string name, std::string driver_path, int count, uint64_t memory,
           double link_bandwidth, int fallback, std::vector<std::string> forced_fallbacks) {
          open_driver({std::move(name), std::move(driver_path), count, memory, link_bandwidth,
                       static_cast<Fallback>(fallback), std::move(forced_fallbacks)});
        });
  m.def("activate", activate);
  m.def("driver_name", driver_name);
  m.def("driver_version",
        [] { return std::pair(driver_table().abi_major, driver_table().abi_minor); });
  m.def("is_cpu",
        [](c10::DeviceIndex device) { return device_info(device).capabilities.is_cpu != 0; });
  m.def("driver_failures", driver_failures);
  m.def("can_reach_peer", can_reach_peer);
  m.def("device_count", device_count);
  m.def("device_name",
        [](c10::DeviceIndex device) { return std::string(device_info(device).name); });
  m.def("total_memory", [](c10::DeviceIndex device) { return device_info(device).total_memory; });
  m.def("init", [] { driver(); });
  m.def("device_was_used", device_was_used);
  m.def("in_bad_fork", in_bad_fork);
  m.def("default_generator", [](c10::DeviceIndex device) { return default_generator(device); });
  m.def("finish_remaining_work", finish_remaining_work);
}

void bind_streams(py::module_& m) {
  m.def("default_stream", default_stream);
  m.def("is_capturing",
        [] { return device_count() != 0 && Capture::of(current_stream(-1)) != nullptr; });
  m.def("is_high_priority", is_high_priority);
  m.def(
      "sleep", [](uint64_t nanoseconds) { sleep(current_stream(-1), nanoseconds); },
      py::call_guard<py::gil_scoped_release>());
  m.def("sync_debug_mode", [] { return static_cast<int>(sync_debug_mode.load()); });
  m.def("set_sync_debug_mode",
        [](int mode) { sync_debug_mode = static_cast<SyncDebugMode>(mode); });
}

void bind_sharing(py::module_& m) {
  m.def("can_share_memory", can_share_memory);
  m.def("whereabouts", [](const c10::Storage& storage) {
    const auto [shared, size, offset] = whereabouts(storage);
    return std::tuple(shared, size, offset);
  });
  m.def("move_to_shared_memory", move_to_shared_memory, py::call_guard<py::gil_scoped_release>());
}

void bind_op_stack(py::module_& m) {
  m.def("watch_ops", watch_ops);
  m.def("unwatch_ops", unwatch_ops);
  m.def("op_stack", op_stack);
}

void bind_launch_log(py::module_& m) {
  py::class_<LaunchLog, std::shared_ptr<LaunchLog>>(m, "LaunchLog", py::module_local())
      .def(py::init<>())
      .def("start", [](std::shared_ptr<LaunchLog> log) { add_observer(std::move(log)); })
      .def("stop", [](const LaunchLog& log) { remove_observer(&log); })
      .def("names", &LaunchLog::names);
}

}  // namespace
}  // namespace mydev

PYBIND11_MODULE(_C, m) {
  mydev::wait_as_python_does();
  mydev::bind_device(m);
  mydev::bind_streams(m);
  mydev::bind_memory(m);
  mydev::bind_kernels(m);
  mydev::bind_porting(m);
  mydev::bind_compile(m);
  mydev::bind_sanitizer(m);
  mydev::bind_stand_in(m);
  mydev::bind_dry_run(m);
  mydev::bind_sharing(m);
  mydev::bind_op_stack(m);
  mydev::bind_launch_log(m);
  // c10's errors become the same Python exceptions as in torch's own functions.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });
}
