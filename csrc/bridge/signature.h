#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/CallOnce.h>

#include <string>
#include <vector>

namespace mydev {

// What the bridge needs to know of an op's arguments, and CUDA's rules for their devices.
struct Signature {
  enum class OnCpu { kNever, kIfScalar, kAlways };

  struct Argument {
    std::string name;
    bool writes;
    bool is_generator;
    OnCpu on_cpu;
  };

  explicit Signature(const c10::OperatorHandle& op);

  // The device that the call runs on. Throws where CUDA would refuse the mix.
  c10::DeviceIndex device_of(c10::ArrayRef<c10::IValue> values) const;

  // Whether CUDA makes the host wait for this call: to learn a value or a size, or to send indices.
  bool makes_host_wait(c10::ArrayRef<c10::IValue> values) const;
  // Whether it does so only since CUDA's kernel checks a value, or takes a number from the host.
  bool makes_cuda_wait(c10::ArrayRef<c10::IValue> values) const;

  std::string name;
  std::vector<Argument> arguments;
  size_t result_count;
  // Whether the kernel makes what backward needs only if an argument requires a gradient.
  bool asks_requires_grad;
  // Whether the kernel may draw random numbers with no generator among its arguments.
  bool may_draw_unasked;
  // Whether the kernel may be given float32 copies of halves; see bridge/widening.h.
  bool may_widen;
  // Whether the results are views of the first argument.
  bool is_view = false;
  // If there is one, it gets the host's aliases in place of the CPU's kernel.
  std::function<void(c10::DispatchKeySet, torch::jit::Stack&)> host_kernel;

 private:
  enum class Waits { kNever, kByIndices, kWithoutOutputSize, kAlways };
  Waits waits_ = Waits::kNever;
  std::optional<int> read_by_host_;
};

// A program uses few of the ops, so reading the schema waits for the first call.
class LazySignature {
 public:
  const Signature& of(const c10::OperatorHandle& op) {
    c10::call_once(once_, [&] { signature_.emplace(op); });
    return *signature_;
  }

 private:
  c10::once_flag once_;
  std::optional<Signature> signature_;
};

}  // namespace mydev
