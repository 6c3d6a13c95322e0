#include "ops/native_call.h"

#include "bridge/fallback.h"
#include "runtime/activation.h"

namespace mydev {
namespace {

std::vector<NativeOp*>& native_ops() {
  static auto& ops = *new std::vector<NativeOp*>;
  return ops;
}

MYDEV_ON_ACTIVATE(kBridge) {
  NativeOp::apply_settings();
}

}  // namespace

NativeOp::NativeOp(std::string name) : name_(std::move(name)) {
  native_ops().push_back(this);
}

const std::vector<NativeOp*>& NativeOp::all() {
  return native_ops();
}

void NativeOp::apply_settings() {
  for (NativeOp* op : native_ops()) op->is_allowed_ = !force_fallback_if_named(op->name_);
}

}  // namespace mydev
