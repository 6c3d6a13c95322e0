// The CPU's part in a dry run: its ops skip absent values too, and its large tensors are lazy.
#pragma once

#include <ATen/core/Tensor.h>

namespace mydev::dry_run {

void take_over_the_host();

// Whether this large CPU tensor may have real values. The first few do, which are mostly a
// program's data; all of a model's would not fit.
bool host_has_room_for(const at::Tensor& tensor);
bool host_has_time_to_draw(const at::Tensor& tensor);

// The storage then reads as zeros. Returns false, and leaves it, if its memory is not lazy.
bool give_up_ram(const c10::Storage& storage);

// While one lives, a larger allocation of this thread's CPU memory throws.
class HostLimit {
 public:
  explicit HostLimit(size_t bytes);
  HostLimit(const HostLimit&) = delete;
  ~HostLimit();

  const size_t bytes;
  bool was_met = false;

 private:
  HostLimit* outer_;
};

}  // namespace mydev::dry_run
