// Bindings of the census and of shadow comparison.

#include <c10/core/InferenceMode.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/fallback.h"
#include "core/callbacks.h"
#include "ops/native.h"
#include "python/bindings.h"
#include "python/values.h"
#include "tools/census.h"

namespace mydev {
namespace {

py::handle python_start;  // It is never released.

// Python is called from inside a kernel, with autograd back on for the CPU's reference.
Comparison start_in_python(const std::string& op, Arguments arguments, const c10::IValue& grad) {
  const py::gil_scoped_acquire gil;
  const c10::InferenceMode autograd_as_usual(false);
  py::list items;
  for (const c10::IValue& value : arguments) items.append(to_python(value));
  py::object finish = python_start(items, op, to_python(grad));
  if (finish.is_none()) return nullptr;
  const std::shared_ptr<py::object> kept(new py::object(std::move(finish)), [](py::object* object) {
    const py::gil_scoped_acquire gil;
    delete object;
  });
  return [kept](const c10::IValue& results) {
    const py::gil_scoped_acquire gil;
    const c10::InferenceMode autograd_as_usual(false);
    (*kept)(to_python(results));
  };
}

py::list census_rows(Census& census) {
  // By Launch::Kind.
  constexpr const char* kPaths[] = {"native", "copy", "bridged", "compiled", "collective"};
  py::list rows;
  for (const auto& [key, row] : census.rows()) {
    py::list dtypes;
    for (const c10::ScalarType dtype : row.dtypes) {
      if (dtype != c10::ScalarType::Undefined) dtypes.append(c10::getDtypeNames(dtype).first);
    }
    rows.append(py::make_tuple(key.first, kPaths[static_cast<int>(key.second)], row.calls,
                               row.seconds, row.bytes, dtypes));
  }
  return rows;
}

}  // namespace

void bind_porting(py::module_& m) {
  py::class_<Census, std::shared_ptr<Census>>(m, "Census", py::module_local())
      .def(py::init<>())
      .def("start", [](std::shared_ptr<Census> census) { add_observer(std::move(census)); })
      .def("stop", [](const Census& census) { remove_observer(&census); })
      .def("rows", census_rows);
  m.def("native_ops", native_ops);
  m.def("pattern_matches", pattern_matches);
  m.def("compare_with", [](py::function start) {
    python_start = start.release();
    callbacks::start_comparison = start_in_python;
  });
}

}  // namespace mydev
