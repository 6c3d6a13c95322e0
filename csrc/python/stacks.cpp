#include "python/stacks.h"

#include <unordered_map>
#include <unordered_set>

#include "core/callbacks.h"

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

// Calls visit(code, frame), innermost first, until it returns false. It takes the GIL.
template <class Visit>
void walk_frames(const Visit& visit) {
  const py::gil_scoped_acquire gil;
  const py::error_scope pending_exception;
  auto owner = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (owner) {
    auto* frame = reinterpret_cast<PyFrameObject*>(owner.ptr());
    PyCodeObject* code = PyFrame_GetCode(frame);
    Py_DECREF(code);  // The frame keeps it.
    if (!visit(*code, frame)) return;
    owner = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
}

bool runs_python() {
  return Py_IsInitialized() && PyGILState_GetThisThreadState() != nullptr;
}

py::handle rank_of_file;  // It is never released.

struct File {
  const std::string* name;
  int rank;
};

File file_of(const PyCodeObject& code) {
  static auto& known = *new std::unordered_map<PyObject*, File>;  // The GIL guards it.
  if (const auto found = known.find(code.co_filename); found != known.end()) return found->second;
  const py::handle name = py::handle(code.co_filename).inc_ref();  // So that it stays the key.
  const File file{interned(name.ptr()), rank_of_file(name).cast<int>()};
  known.emplace(name.ptr(), file);
  return file;
}

}  // namespace

std::pair<Site, Site> user_and_library_sites() {
  Site site, in_library;
  if (!runs_python()) return {};
  int lowest = std::numeric_limits<int>::max();
  walk_frames([&](const PyCodeObject& code, PyFrameObject* frame) {
    const File file = file_of(code);
    if (file.rank < lowest) {
      if (lowest == 1) in_library = site;
      lowest = file.rank;
      site = {file.name, PyFrame_GetLineNumber(frame)};
    }
    return lowest != 0;
  });
  return {site, in_library};
}

Stack python_stack() {
  if (!runs_python()) return nullptr;
  auto stack = std::make_shared<PythonStack>();
  walk_frames([&](const PyCodeObject& code, PyFrameObject* frame) {
    stack->frames.push_back(
        {interned(code.co_filename), interned(code.co_name), PyFrame_GetLineNumber(frame)});
    return true;
  });
  return stack;
}

void rank_files_with(py::function rank) {
  rank_of_file = rank.release();
  callbacks::user_site = [] { return user_and_library_sites().first; };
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
