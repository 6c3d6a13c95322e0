#include "bridge/fallback.h"

#include <fnmatch.h>

#include <mutex>
#include <set>

#include "bridge/values.h"
#include "core/callbacks.h"
#include "core/device.h"

namespace mydev {

static auto& forced = *new std::set<std::string>;  // Written only at activation.

// "add" means add.Tensor and add_.Tensor too.
bool pattern_matches(const std::string& pattern, const std::string& op) {
  const std::string overload = op.substr(op.rfind(':') + 1);
  const std::string name = overload.substr(0, overload.find('.'));
  const std::string functional = name.substr(0, name.find_last_not_of('_') + 1);
  return std::ranges::any_of(std::array{overload, name, functional}, [&](const std::string& form) {
    return fnmatch(pattern.c_str(), form.c_str(), FNM_CASEFOLD) == 0;
  });
}

static bool is_named(const std::string& op) {
  return std::ranges::any_of(settings().forced_fallbacks, [&](const std::string& pattern) {
    return pattern_matches(pattern, op);
  });
}

bool force_fallback_if_named(const std::string& op) {
  if (is_named(op)) forced.insert(op);
  return forced.contains(op);
}

bool is_forced_to_fall_back(const std::string& op) {
  return callbacks::decompose != nullptr ? is_named(op) : forced.contains(op);
}

static std::string describe(const std::string& op, c10::ArrayRef<c10::IValue> arguments) {
  std::string call = op + "(";
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (call.size() > 200) return;
      call.append(call.back() == '(' ? "" : ", ")
          .append(c10::getDtypeNames(tensor.scalar_type()).first);
    });
  }
  return backend_name() + ": the driver " + driver_name() + " has no kernel for this call of " +
         call + ")";
}

void note_fallback(const std::string& op, c10::ArrayRef<c10::IValue> arguments) {
  if (is_forced_to_fall_back(op)) return;
  TORCH_CHECK_NOT_IMPLEMENTED(settings().fallback != Fallback::kError, describe(op, arguments),
                              ", and MYDEV_FALLBACK=error forbids running it on the CPU");

  static std::mutex mutex;
  static auto& warned = *new std::set<std::string>;
  std::unique_lock lock(mutex);
  const bool is_first = warned.insert(op).second;
  lock.unlock();
  if (is_first) TORCH_WARN(describe(op, arguments), ", so it runs on the CPU");
}

}  // namespace mydev
