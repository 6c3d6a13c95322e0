#include "python/stacks.h"

#include <unordered_set>

namespace py = pybind11;

namespace mydev {
namespace {

// It holds no Python object, since the cache drops stacks without the GIL.
struct PythonStack final : c10::GatheredContext {
  struct Frame {
    const std::string* filename;
    const std::string* name;
    int line;
  };
  std::vector<Frame> frames;
};

// The GIL guards the set.
const std::string* interned(PyObject* text) {
  static auto& all = *new std::unordered_set<std::string>;
  const auto bytes =
      py::reinterpret_steal<py::bytes>(PyUnicode_AsEncodedString(text, "utf-8", "replace"));
  return &*all.insert(bytes).first;
}

}  // namespace

Stack python_stack() {
  if (!Py_IsInitialized() || PyGILState_GetThisThreadState() == nullptr) return nullptr;
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_exception;
  auto stack = std::make_shared<PythonStack>();
  auto owner = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (owner) {
    auto* frame = reinterpret_cast<PyFrameObject*>(owner.ptr());
    PyCodeObject* code = PyFrame_GetCode(frame);
    stack->frames.push_back(
        {interned(code->co_filename), interned(code->co_name), PyFrame_GetLineNumber(frame)});
    Py_DECREF(code);
    owner = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return stack;
}

py::list frames_of(const Stack& stack) {
  using namespace py::literals;
  py::list frames;
  if (!stack) return frames;
  for (const auto& frame : static_cast<const PythonStack&>(*stack).frames) {
    frames.append(
        py::dict("filename"_a = *frame.filename, "line"_a = frame.line, "name"_a = *frame.name));
  }
  return frames;
}

}  // namespace mydev
