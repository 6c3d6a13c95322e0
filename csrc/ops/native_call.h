// What the porting tools need of an op that has a kernel of the device's own.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>

#include "runtime/launch.h"

namespace mydev {

// An object lives as long as the process.
class NativeOp {
 public:
  // The name is like aten::add.Tensor.
  explicit NativeOp(std::string name);
  NativeOp(const NativeOp&) = delete;

  const std::string& name() const { return name_; }
  // False if MYDEV_FORCE_FALLBACK names it.
  bool is_allowed() const { return is_allowed_; }

  static const std::vector<NativeOp*>& all();
  static void apply_settings();

 private:
  std::string name_;
  bool is_allowed_ = true;
};

// MYDEV_COMPARE. It is given the arguments before the kernel runs, and returns what to call with
// the results. For a backward it also gets the output's gradient, and the results are gradients.
using Values = std::vector<c10::IValue>;
using Comparison = std::function<void(const Values& results)>;
inline Comparison (*start_comparison)(const NativeOp&, const Values& arguments,
                                      const at::Tensor& grad) = nullptr;

// Lives through one call of a native kernel. `arguments` makes the op's Values, if anyone asks.
class NativeCall {
 public:
  template <class MakeArguments>
  NativeCall(const NativeOp& op, c10::ScalarType dtype, const MakeArguments& arguments,
             const at::Tensor& grad = {}) {
    // What a native kernel calls is part of it.
    if (start_comparison != nullptr && OpCall::current() == nullptr) [[unlikely]] {
      comparison_ = start_comparison(op, arguments(), grad);
    }
    call_.emplace(op.name(), dtype);
  }

  // Not called if the kernel declines the call.
  template <class... Results>
  void finish(const Results&... results) {
    call_.reset();
    if (comparison_) [[unlikely]]
      comparison_({c10::IValue(results)...});
  }

 private:
  Comparison comparison_;
  std::optional<OpCall> call_;
};

}  // namespace mydev
