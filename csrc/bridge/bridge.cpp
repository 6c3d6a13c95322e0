#include "bridge/bridge.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>

#include <span>

#include "bridge/draws.h"
#include "bridge/fallback.h"
#include "bridge/host_call.h"
#include "bridge/operands.h"
#include "bridge/replay.h"
#include "bridge/values.h"
#include "bridge/widening.h"
#include "core/callbacks.h"
#include "core/host_wait.h"
#include "core/order.h"
#include "core/stream.h"
#include "core/stream_lock.h"
#include "memory/regions.h"
#include "memory/snapshot.h"
#include "torch/generator.h"

namespace mydev {
namespace {

// With the CPU's backend bit, these make SparseCPU, SparseCsrCPU and NestedTensorCPU.
constexpr c10::DispatchKeySet kLayouts({c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr,
                                        c10::DispatchKey::NestedTensor});

std::span<c10::IValue> top(torch::jit::Stack& stack, size_t count) {
  return std::span(stack).last(count);
}

void call_cpu_kernel(const c10::OperatorHandle& op, const Signature& signature, c10::Stream stream,
                     torch::jit::Stack& stack) {
  // Under inference mode too, a view of a normal tensor is a normal tensor.
  const bool makes_normal_view =
      signature.is_view && c10::InferenceMode::is_enabled() &&
      !top(stack, signature.arguments.size())[0].toTensor().is_inference();
  HostCall call(stream);
  c10::DispatchKeySet layouts;
  const Signature::Argument* argument = signature.arguments.data();
  for (c10::IValue& value : top(stack, signature.arguments.size())) {
    if (argument->is_generator) {
      value = next_host_generator(
          value.isNone() ? default_generator(stream.device_index()) : value.toGenerator(), stream);
    } else if (value.isDevice() && value.toDevice().type() == kDeviceType) {
      value = c10::Device(at::kCPU);
    } else {
      convert_tensors(value, [&](at::Tensor tensor) {
        if (!tensor.is_privateuseone()) return tensor;
        layouts = layouts | (tensor.key_set() & kLayouts);
        const bool requires_grad = signature.asks_requires_grad && tensor.requires_grad();
        at::Tensor alias = call.host_alias(c10::MaybeOwned<at::Tensor>::owned(std::move(tensor)),
                                           argument->writes);
        if (requires_grad) alias.set_requires_grad(true);
        return alias;
      });
    }
    ++argument;
  }

  const c10::DispatchKeySet keys = layouts | c10::DispatchKeySet(c10::DispatchKey::CPU);
  std::optional<DeviceDraws> draws;
  if (signature.may_draw_unasked) draws.emplace(stream);
  if (signature.host_kernel) {
    signature.host_kernel(keys, stack);
  } else if (signature.may_widen) {
    call_widened(op, signature, keys, stack);
  } else {
    op.redispatchBoxed(keys, &stack);
  }

  call.write_back();
  std::optional<c10::InferenceMode> mode;
  if (makes_normal_view) mode.emplace(false);
  for (c10::IValue& value : top(stack, signature.result_count)) {
    convert_tensors(value,
                    [&](at::Tensor result) { return call.as_device_tensor(std::move(result)); });
  }
}

void before_writes(const Signature& signature, c10::ArrayRef<c10::IValue> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!signature.arguments[i].writes) continue;
    for_each_tensor(values[i], [](const at::Tensor& tensor) {
      if (tensor.has_storage()) before_write(range_of(tensor));
    });
  }
}

}  // namespace

void run_bridged(const c10::OperatorHandle& op, const Signature& signature,
                 torch::jit::Stack& stack) {
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(stack, signature.arguments.size());
  const c10::Stream stream = current_stream(signature.device_of(values));
  if (callbacks::decompose != nullptr && !is_forced_to_fall_back(signature.name)) {
    const c10::DeviceGuard guard(stream.device());
    if (callbacks::decompose(op, stack)) return;
  }
  if (settings().fallback != Fallback::kAllow) [[unlikely]]
    note_fallback(signature.name, values);
  const bool host_waits = signature.makes_host_wait(values) ||
                          (signature.makes_cuda_wait(values) && keeps_cudas_wait(stream));
  if (host_waits) note_host_wait(stream, signature.name);
  if (snapshots_exist()) before_writes(signature, values);
  const StreamLock lock(stream, StreamLock::When::kStreamIsIdle);
  launch(
      [&] {
        Launch described{Launch::Kind::kBridged, signature.name, stream};
        describe_arguments(op, signature, values, described);
        return described;
      },
      [&](Launch* described) {
        torch::jit::Stack arguments;
        if (wants_replay(described)) {
          forbid_sparse_writes(signature, stream, values);
          arguments = values.vec();
        }
        const auto run = [&] { call_cpu_kernel(op, signature, stream, stack); };
        if (described == nullptr) return run();
        if (callbacks::run_dry != nullptr) {
          described->is_skipped = callbacks::run_dry(op, signature, stack, run);
        } else {
          run();
        }
        const c10::ArrayRef<c10::IValue> results = torch::jit::last(stack, signature.result_count);
        describe_results(signature, results, *described);
        if (wants_replay(described)) {
          described->replay = make_replay(op, signature, stream, std::move(arguments), results);
        }
      });
  if (host_waits) host_has_waited(stream);
}

}  // namespace mydev
