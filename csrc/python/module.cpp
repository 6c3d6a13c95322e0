// torch_mydev._C. Its types are in torch_mydev/_C.pyi.

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "autograd/engine.h"
#include "runtime/activation.h"
#include "runtime/generator.h"
#include "runtime/launch_log.h"
#include "runtime/stream.h"

namespace mydev {
namespace {

// Python runs signal handlers on its main thread only. Other threads must not even ask: taking the
// GIL while the interpreter shuts down would end them in the middle of C++ frames.
unsigned long main_thread = 0;

void raise_pending_signal() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void bind_device(py::module_& m) {
  m.def("slot_is_taken", slot_is_taken);
  m.def("autograd_engine_has_started", autograd_engine_has_started);
  m.def("activate", [](std::string driver_path, int count, uint64_t memory, double link_bandwidth) {
    activate({std::move(driver_path), count, memory, link_bandwidth});
  });
  m.def("driver_name", driver_name);
  m.def("device_count", device_count);
  m.def("device_name",
        [](c10::DeviceIndex device) { return std::string(device_info(device).name); });
  m.def("total_memory", [](c10::DeviceIndex device) { return device_info(device).total_memory; });
  m.def("device_was_used", device_was_used);
  m.def("in_bad_fork", in_bad_fork);
  m.def("default_generator", [](c10::DeviceIndex device) { return default_generator(device); });
  m.attr("ABI_VERSION") = py::make_tuple(MYDEV_ABI_MAJOR, MYDEV_ABI_MINOR);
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
  mydev::main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  mydev::poll_interrupt = mydev::raise_pending_signal;
  mydev::bind_device(m);
  mydev::bind_launch_log(m);
}
