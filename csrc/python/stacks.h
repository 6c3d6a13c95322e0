// Python stacks, for the memory history and the sanitizer.
#pragma once

#include <pybind11/pybind11.h>

#include "memory/block.h"

namespace mydev {

// Takes the GIL. Null on a thread that runs no Python, such as autograd's.
Stack python_stack();

// A list of {"filename", "line", "name"}, innermost first. Needs the GIL.
pybind11::list frames_of(const Stack& stack);

// Supplies callbacks::user_site(). rank(filename) is 0 for the user's files, and more for those of
// libraries. The site is the innermost frame of the lowest rank.
void rank_files_with(pybind11::function rank);
// That site, and the innermost frame of rank 1 that it has called, if there is one.
std::pair<Site, Site> user_and_library_sites();

}  // namespace mydev
