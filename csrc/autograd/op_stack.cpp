#include "autograd/op_stack.h"

#include <ATen/record_function.h>

namespace mydev {
namespace {

thread_local std::vector<const at::RecordFunction*> open_ops;
thread_local uint64_t broadcasts = 0;

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& op) {
  // A Python Function is recorded under its name. DataParallel calls this one to make replicas.
  if (std::string_view(op.name()) == "Broadcast") ++broadcasts;
  // Two callbacks see the op if a thread that inherited one starts watching too.
  if (open_ops.empty() || open_ops.back() != &op) open_ops.push_back(&op);
  return nullptr;
}

void leave(const at::RecordFunction& op, at::ObserverContext*) {
  std::erase(open_ops, &op);
}

}  // namespace

uint64_t watch_ops() {
  return at::addThreadLocalCallback(
      at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}));
}

void unwatch_ops(uint64_t handle) {
  at::removeCallback(handle);
}

uint64_t replications_seen() {
  return broadcasts;
}

std::vector<std::string> op_stack() {
  std::vector<std::string> names;
  for (const at::RecordFunction* op : open_ops) names.emplace_back(op->name());
  return names;
}

}  // namespace mydev
