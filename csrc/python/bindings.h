// The parts of torch_mydev._C. Its types are in torch_mydev/_C.pyi.
#pragma once

#include <pybind11/pybind11.h>

namespace mydev {

void bind_compile(pybind11::module_& m);
void bind_dry_run(pybind11::module_& m);
void bind_kernels(pybind11::module_& m);
void bind_memory(pybind11::module_& m);
void bind_porting(pybind11::module_& m);
void bind_sanitizer(pybind11::module_& m);
void bind_stand_in(pybind11::module_& m);
void wait_as_python_does();

}  // namespace mydev
