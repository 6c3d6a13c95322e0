// copy_ and item(). A link only moves runs of bytes, so a copy that changes layout or dtype is
// done on one side of the link, and the bytes then cross as they are.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/copy.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "bridge/host_call.h"
#include "bridge/python_number.h"
#include "core/capture.h"
#include "core/event.h"
#include "core/host_wait.h"
#include "core/tally.h"
#include "memory/pinned_allocator.h"
#include "memory/transfer.h"
#include "ops/native.h"

namespace mydev {
namespace {

// Pinned memory stays cached, so a larger upload of pageable memory is not staged. CUDA's may wait
// for its stream too.
constexpr size_t kLargestStagedUpload = 16 << 20;

// Whether copying the bytes of one to the other copies the values.
bool have_same_bytes(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.is_conj() != b.is_conj() || a.is_neg() != b.is_neg() ||
      a.sizes() != b.sizes()) {
    return false;
  }
  return (a.is_contiguous() && b.is_contiguous()) ||
         (a.is_non_overlapping_and_dense() && a.strides() == b.strides());
}

// An empty tensor on `device` that has the same bytes as `like`, which is dense.
at::Tensor empty_like_on(at::Device device, const at::Tensor& like, bool pinned) {
  at::Tensor twin = at::empty_strided(like.sizes(), like.strides(),
                                      like.options().device(device).pinned_memory(pinned));
  twin._set_conj(like.is_conj());
  twin._set_neg(like.is_neg());
  return twin;
}

Region writable_bytes(const at::Tensor& tensor) {
  tensor.mutable_data_ptr();  // A lazy copy gets memory of its own.
  return bytes_of(tensor);
}

// The copy is ordered after both devices' current streams, and both are ordered after it.
void transfer_between_devices(const at::Tensor& to, const at::Tensor& from) {
  const c10::Stream sender = current_stream(from.device().index());
  const c10::Stream receiver = current_stream(to.device().index());
  const Region target = writable_bytes(to);
  Event(receiver).block(sender);
  copy_on_device(sender, target, bytes_of(from));
  Event(sender).block(receiver);
}

void transfer_with_host(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const c10::Stream stream = current_stream((to.is_cpu() ? from : to).device().index());
  const Region target = writable_bytes(to), source = bytes_of(from);
  const auto queue_copy = [&] {
    to.is_cpu() ? copy_to_host(stream, target, source) : copy_to_device(stream, target, source);
  };
  (to.is_cpu() ? tally::bytes_to_host : tally::bytes_to_device) += to.nbytes();
  // Only pinned memory can be kept alive for the copy, which record_event sees to.
  void* host = const_cast<void*>((to.is_cpu() ? target : source).address);
  if (non_blocking && pinned_allocator()->record_event(host, nullptr, stream)) {
    if (const auto capture = Capture::of(stream)) {
      capture->keep_alive(std::make_shared<c10::Storage>((to.is_cpu() ? to : from).storage()));
    }
    return queue_copy();
  }
  if (non_blocking && from.is_cpu()) return copy_and_wait(stream, queue_copy);
  note_host_wait(stream,
                 to.is_cpu() ? "a blocking copy to the CPU" : "a blocking copy from the CPU");
  copy_and_wait(stream, queue_copy);
  host_has_waited(stream);
}

void copy_across(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (!to.is_non_overlapping_and_dense()) {
    const at::Tensor staged = at::empty_like(to);
    copy_across(staged, from, non_blocking && !to.is_cpu());
    to.copy_(staged);
    return;
  }

  const bool is_same = have_same_bytes(to, from);
  // As on CUDA, pageable memory is read before a non-blocking copy returns.
  const bool is_async_upload = non_blocking && from.is_cpu();
  const bool has_pinned = is_async_upload && is_pinned(from.const_data_ptr());
  const bool needs_pinned = has_pinned || (is_async_upload && to.nbytes() <= kLargestStagedUpload);

  // Queued work may still be writing pinned memory, so its bytes cross first and are converted
  // after.
  if (has_pinned && !is_same && from.is_non_overlapping_and_dense()) {
    const at::Tensor staged = empty_like_on(to.device(), from, /*pinned=*/false);
    transfer_with_host(staged, from, non_blocking);
    to.copy_(staged);
    return;
  }

  const bool is_ready = is_same && has_pinned == needs_pinned;
  if (from.is_cpu() && (!is_ready || (is_async_upload && !has_pinned))) {
    // A replay would send the staged values again, and not the tensor's new ones.
    forbid_in_capture(current_stream(to.device().index()),
                      "a copy from a CPU tensor that is not pinned, or not dense");
  }
  const at::Tensor source =
      is_ready ? from : empty_like_on(from.device(), to, needs_pinned).copy_(from);
  if (to.is_cpu() || from.is_cpu()) return transfer_with_host(to, source, non_blocking);
  if (can_reach_peer(from.device().index(), to.device().index()))
    return transfer_between_devices(to, source);
  const at::Tensor on_host = empty_like_on(at::kCPU, source, /*pinned=*/false);
  transfer_with_host(on_host, source, /*non_blocking=*/false);
  transfer_with_host(to, on_host, /*non_blocking=*/false);
}

// A change of layout or of dtype on one device.
Maybe copy_by_kernel(const at::Tensor& to, const at::Tensor& from, bool) {
  if (to.device() != from.device() || !is_plain(to) || !is_plain(from) ||
      have_same_bytes(to, from) || at::has_internal_overlap(to) == at::MemOverlap::Yes) {
    return std::nullopt;
  }
  const bool casts = to.dtype() != from.dtype();
  if (casts ? !can_cast(from, to.scalar_type()) : to.itemsize() > 8) return std::nullopt;
  const at::Tensor target = casts ? to : as_bits(to), source = casts ? from : as_bits(from);
  at::TensorIteratorConfig config;
  config.add_output(target).add_const_input(source).resize_outputs(false).check_all_same_dtype(
      false);
  return Kernel(casts ? MYDEV_CAST : MYDEV_COPY, source).launch(config.build()) ? Maybe(to)
                                                                                : std::nullopt;
}

// It checks the arguments, and calls _copy_from.
at::Tensor stock_copy(at::Tensor to, const at::Tensor& from, bool non_blocking) {
  return at::native::copy_(to, from, non_blocking);
}

void wait_as_for_upload(at::Device device) {
  const c10::Stream stream = current_stream(device.index());
  if (!keeps_cudas_wait(stream)) return;
  note_host_wait(stream, "setting an element to a Python number");
  drain(stream);
  host_has_waited(stream);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  // The CPU's copy between float16 and float32 overlooks the negative bit, so do one at a time.
  if (to.dtype() != from.dtype() && (to.is_neg() || from.is_neg())) {
    return copy_from(from.resolve_neg().to(to.dtype()), to, non_blocking);
  }

  if (to.device() == from.device()) {
    if (to.dim() == 0 && is_python_number(from)) wait_as_for_upload(to.device());
    if (to.numel() != 0 && have_same_bytes(to, from) &&
        at::get_overlap_status(to, from) == at::MemOverlapStatus::No) {
      copy_on_device(current_stream(to.device().index()), writable_bytes(to), bytes_of(from));
    } else if (to.numel() != 0 || !at::is_expandable_to(from.sizes(), to.sizes())) {
      run_bridged<at::_ops::copy_>(to, from, false);
    }
    return to;
  }

  const at::Tensor& other = to.is_privateuseone() ? from : to;
  if (!other.is_cpu() && !other.is_privateuseone()) return to.copy_(from.cpu());
  at::assert_no_internal_overlap(to);
  const at::Tensor expanded = from.sizes() == to.sizes() ? from : from.expand(to.sizes());
  if (to.numel() != 0) copy_across(to, expanded, non_blocking);
  return to;
}

at::Scalar local_scalar_dense(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const at::Tensor host = at::empty({}, self.options().device(at::kCPU));
  const c10::Stream stream = current_stream(self.device().index());
  note_host_wait(stream, "item()");
  copy_and_wait(stream, [&] {
    Region value{{range_of(self).address, self.itemsize()}};
    value.needs = Region::Needs::kAll;
    value.holds = self.scalar_type();
    copy_to_host(stream, Region{{host.mutable_data_ptr(), value.size, /*on_host=*/true}}, value);
  });
  host_has_waited(stream);
  tally::bytes_to_host += self.itemsize();
  return at::_local_scalar_dense(host);
}

MYDEV_NATIVE("copy_", copy_by_kernel, any_kernel_of({MYDEV_COPY, MYDEV_CAST}),
             .otherwise = stock_copy);

MYDEV_KERNELS(PrivateUse1, m) {
  m.impl("_copy_from", TORCH_FN(copy_from));
  m.impl("_local_scalar_dense", TORCH_FN(local_scalar_dense));
}

// The fallbacks at these keys resolve the bit with a copy, which would come back here without end.
MYDEV_KERNELS(Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

MYDEV_KERNELS(Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace mydev
