#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace mydev {

// The CPU tensors that Gloo works on for one call. They are contiguous, since Gloo takes a pointer
// and a count. Where the driver maps memory, one is the device's own bytes; otherwise it is a copy.
class Staging {
 public:
  // Waits for the stream's queued work.
  explicit Staging(c10::Stream stream);

  // With the tensor's values.
  at::Tensor input(const at::Tensor& tensor);
  // The same, and finish() gives the tensor what is in it by then.
  at::Tensor output(const at::Tensor& tensor);
  // finish() gives the tensor the values of `host`, which has as many.
  void assign(const at::Tensor& tensor, at::Tensor host);

  // Call it once Gloo is done, from any thread.
  void finish();

 private:
  struct Result {
    at::Tensor device, host;
  };

  c10::Stream stream_;
  std::vector<Result> results_;
};

}  // namespace mydev
