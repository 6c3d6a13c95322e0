// What a dry run knows of the values in each block of the device, and in the CPU's storages.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/callbacks.h"
#include "core/launch.h"

namespace mydev::dry_run {

// The device keeps no floating-point values in a larger block than this,
constexpr size_t kLargestReal = 1 << 20;
// and none of any dtype in a larger one than this.
constexpr size_t kLargestRealIntegers = 256 << 20;

struct Values {
  enum Kind {
    kReal,
    kMadeUp,  // There are bytes, but they come from a guess.
    kAbsent,  // There are none. Each element counts as 1.0, or as `integer` if it is no fraction.
  };
  Kind kind = kReal;
  int64_t integer = 0;

  void operator|=(const Values& other) { *this = other.kind > kind ? other : *this; }
};

inline bool is_fractional(at::ScalarType dtype) {
  return at::isFloatingType(dtype) || at::isComplexType(dtype);
}

inline bool is_too_large(at::ScalarType dtype, size_t bytes) {
  return bytes > (is_fractional(dtype) ? kLargestReal : kLargestRealIntegers);
}

// With `overwrites`, what the memory held does not count if the region is all of it.
Values values_of(const Region& region, bool overwrites = false);
Values values_of(const at::Tensor& tensor, bool overwrites = false);
// Memory gets more real only where a block of the device is overwritten whole.
void set_values(const Region& region, Values values, bool overwrites = false);
void set_values(const at::Tensor& tensor, Values values, bool overwrites = false);
void forget_values(const Block& block);

void set_on_host(c10::StorageImpl& storage, Values values);
// The large floating-point tensors within a file's mapping are absent, so they are never read.
void leave_unread(c10::StorageImpl& file);

}  // namespace mydev::dry_run
