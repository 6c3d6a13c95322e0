#include "tools/workspaces.h"

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>
#include <mutex>
#include <set>

#include "core/stream.h"
#include "memory/allocator.h"
#include "tools/gate.h"

namespace mydev {
namespace {

size_t workspace_size = 0;
std::mutex workspaces_mutex;
// By a number for the thread, device and stream. Never destroyed, like the cache.
auto& workspaces = *new std::map<std::tuple<int, c10::DeviceIndex, c10::StreamId>, c10::DataPtr>;

// Like a cuBLAS handle, the number of a thread that has ended goes to the next thread.
struct ThreadNumber {
  ThreadNumber() {
    const std::lock_guard lock(workspaces_mutex);
    while (!in_use.insert(number).second) ++number;
  }
  ~ThreadNumber() {
    const std::lock_guard lock(workspaces_mutex);
    in_use.erase(number);
  }

  static inline std::set<int>& in_use = *new std::set<int>;
  int number = 0;
};

void take_workspace(c10::Stream stream) {
  // On CUDA, backward has a thread of its own.
  thread_local const ThreadNumber thread;
  const bool is_backward = torch::autograd::get_current_graph_task_id() >= 0;
  const std::tuple key(is_backward ? -1 : thread.number, stream.device_index(), stream.id());
  if (const std::lock_guard lock(workspaces_mutex); workspaces.contains(key)) return;
  c10::DataPtr workspace = allocate(stream, workspace_size);  // It may take the GIL.
  const std::lock_guard lock(workspaces_mutex);
  workspaces.try_emplace(key, std::move(workspace));
}

// From prepare_matrix_for_cublas() in aten/src/ATen/native/cuda.
bool suits_cublas(const at::Tensor& matrices) {
  const auto lies_by = [&](int64_t fast, int64_t slow) {
    return matrices.stride(fast) == 1 && matrices.stride(slow) >= matrices.size(fast);
  };
  return lies_by(-1, -2) || lies_by(-2, -1) || matrices.is_non_overlapping_and_dense();
}

Scratch prepare_product(c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& first = arguments[0].toTensor();
  if (!first.is_privateuseone()) return {};
  const c10::Stream stream = current_stream(first.device().index());
  // The factors follow any addend.
  const size_t left = arguments.size() > 4 ? 1 : 0;
  Scratch copies;
  for (const size_t i : {left + 1, left}) {
    const at::Tensor& factor = arguments[i].toTensor();
    if (factor.layout() == at::kStrided && factor.dim() >= 2 && !suits_cublas(factor)) {
      copies.push_back(allocate(stream, factor.nbytes()));
    }
  }
  take_workspace(stream);
  return copies;
}

}  // namespace

void take_workspaces(const std::vector<c10::OperatorHandle>& products, size_t bytes_each) {
  workspace_size = bytes_each;
  for (const c10::OperatorHandle& op : products) add_prelude(op, prepare_product);
}

void free_workspaces() {
  std::remove_reference_t<decltype(workspaces)> freed;
  const std::lock_guard lock(workspaces_mutex);
  freed.swap(workspaces);
}

}  // namespace mydev
