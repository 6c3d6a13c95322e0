#include "tools/dry_run/collectives.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "bridge/values.h"
#include "tools/dry_run/values.h"
#include "tools/gate.h"

namespace mydev::dry_run {
namespace {

class Done final : public c10d::Work {
 public:
  explicit Done(std::vector<at::Tensor> results) : results_(std::move(results)) {}

  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds) override { return true; }
  std::vector<at::Tensor> result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  std::vector<at::Tensor> results_;
};

// Each op has its outputs first, and then any separate inputs.
std::vector<at::Tensor> guess_outputs(const std::string& op, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<at::Tensor> outputs;
  for_each_tensor(arguments[0], [&](const at::Tensor& tensor) { outputs.push_back(tensor); });
  if (op == "c10d::broadcast_" || op == "c10d::send" || op == "c10d::barrier") return outputs;
  const bool is_in_place = op.starts_with("c10d::allreduce") || op == "c10d::reduce_";
  for (const at::Tensor& tensor : outputs) {
    const bool has_bytes = is_in_place || !is_fractional(tensor.scalar_type());
    set_values(tensor, {has_bytes ? Values::kMadeUp : Values::kAbsent});
  }
  return outputs;
}

}  // namespace

void complete_collectives() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::DispatchKey key = c10::DispatchKey::PrivateUse1;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = *dispatcher.findOp(name);
    if (name.getNamespace() != "c10d" || !op.hasKernelForDispatchKey(key) ||
        op.schema().returns().empty()) {
      continue;
    }
    replace_kernel(
        op, key,
        [stock = op.getComputedKernelForDispatchKey(key)](
            const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
          const torch::jit::Stack arguments =
              torch::jit::last(*stack, op.schema().arguments().size()).vec();
          // That backend cuts these by rows, and NCCL by elements.
          const std::string& name = op.schema().name();
          const bool is_flat =
              name == "c10d::_allgather_base_" || name == "c10d::_reduce_scatter_base_";
          for (size_t i = 0; is_flat && i < 2; ++i) {
            torch::jit::peek(*stack, i, arguments.size()) = arguments[i].toTensor().reshape(-1);
          }
          stock.callBoxed(op, keys, stack);
          if (is_flat) torch::jit::peek(*stack, 0, 2) = arguments[0];
          stack->back() = c10::intrusive_ptr<c10d::Work>(
              c10::make_intrusive<Done>(guess_outputs(name, arguments)));
        });
  }
}

}  // namespace mydev::dry_run
