#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace mydev {

// A random kernel's key, from the generator or else the device's default one. It is a tensor, so
// that each replay of a graph draws a new one.
at::Tensor random_key(c10::Device device, const std::optional<at::Generator>& generator);

}  // namespace mydev
