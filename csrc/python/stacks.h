// Python stacks, for the memory history.
#pragma once

#include <pybind11/pybind11.h>

#include "runtime/block.h"

namespace mydev {

// Takes the GIL. Null on a thread that runs no Python, such as autograd's.
Stack python_stack();

// A list of {"filename", "line", "name"}, innermost first. Needs the GIL.
pybind11::list frames_of(const Stack& stack);

}  // namespace mydev
