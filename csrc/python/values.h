// An op's arguments and results, between the dispatcher and Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/utils/pybind.h>

namespace mydev {

// A dtype, a layout or a memory format stays a number, which torch.ops takes too.
py::object to_python(const c10::IValue& value);
// With those as torch's objects. None if Python can't be given one of them.
std::optional<py::list> arguments_to_python(const c10::FunctionSchema& schema,
                                            c10::ArrayRef<c10::IValue> arguments);
// From what a Python function returns for the op: a result, or a tuple of several.
std::vector<c10::IValue> results_from_python(const c10::FunctionSchema& schema, py::handle results);

}  // namespace mydev
