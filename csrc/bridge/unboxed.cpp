// A shorter way over the bridge for the most frequent elementwise ops.
//
// A boxed call copies its tensors onto a stack, and copying a tensor that only Python refers to
// takes the GIL, twice. For a small tensor that costs more than the op.

#include <ATen/ops/add.h>
#include <ATen/ops/addcdiv.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/div.h>
#include <ATen/ops/lerp.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/relu.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/sub.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "bridge/host_call.h"
#include "runtime/activation.h"
#include "runtime/launch.h"
#include "runtime/stream.h"

namespace mydev {
namespace {

bool fits(const at::Tensor& tensor, c10::Device device) {
  return tensor.device() == device || (tensor.is_cpu() && tensor.dim() == 0);
}

bool fits(const at::Scalar&, c10::Device) {
  return true;
}

at::Tensor lend(HostCall& call, const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor : call.lend(c10::MaybeOwned<at::Tensor>::borrowed(tensor), false);
}

const at::Scalar& lend(HostCall&, const at::Scalar& scalar) {
  return scalar;
}

template <class Op, class Schema = typename Op::schema>
struct Unboxed;

template <class Op, class Result, class Self, class... Others>
struct Unboxed<Op, Result(Self, Others...)> {
  static constexpr bool kInPlace = std::is_reference_v<Result>;

  static Result run(Self self, Others... others) {
    // Errors and observers are the boxed path's business.
    if (launches_are_observed() || !self.is_privateuseone() ||
        !(fits(others, self.device()) && ...)) {
      torch::jit::Stack results = run_bridged<Op>(self, others...);
      if constexpr (kInPlace) {
        return self;
      } else {
        return std::move(results[0]).toTensor();
      }
    }

    HostCall call(current_stream(self.device().index()));
    at::Tensor alias = call.lend(c10::MaybeOwned<at::Tensor>::borrowed(self), kInPlace);
    Result result =
        Op::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), alias, lend(call, others)...);
    if constexpr (kInPlace) {
      call.write_back();
      return self;
    } else {
      return call.adopt(std::move(result));
    }
  }
};

template <class Op>
void register_one(torch::Library& m) {
  const c10::OperatorName name(Op::name, Op::overload_name);
  if (c10::Dispatcher::singleton().findOp(name)->hasKernelForDispatchKey(
          c10::DispatchKey::PrivateUse1))
    return;
  m.impl(c10::toString(name).c_str(), TORCH_FN(Unboxed<Op>::run));
}

template <class... Ops>
void register_unboxed(torch::Library& m) {
  (register_one<Ops>(m), ...);
}

MYDEV_ON_ACTIVATE(kUnboxed) {
  if (settings().fallback != Fallback::kAllow) return;  // The boxed path reports fallbacks.
  torch::Library& m = make_library("aten", c10::DispatchKey::PrivateUse1);
  using namespace at::_ops;
  register_unboxed<add_Tensor, add__Tensor, sub_Tensor, mul_Tensor, mul__Tensor, div_Tensor,
                   div__Tensor, addcmul_, addcdiv_, lerp__Scalar, at::_ops::sqrt, relu>(m);
}

}  // namespace
}  // namespace mydev
