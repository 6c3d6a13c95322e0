#include "core/launch.h"

#include <mutex>

#include "core/device.h"

namespace mydev {
namespace {

thread_local bool is_launching = false;
thread_local const OpCall* outermost_call = nullptr;
thread_local uint64_t calls_made = 0;
std::mutex observers_mutex;
// Never destroyed, since other threads may launch while the process exits.
auto& observers = *new std::vector<std::shared_ptr<LaunchObserver>>;

}  // namespace

OpCall::OpCall(const std::string& name, c10::ScalarType dtype)
    : name(name), dtype(dtype), serial(++calls_made) {
  if (outermost_call == nullptr) outermost_call = this;
}

OpCall::~OpCall() {
  if (outermost_call == this) outermost_call = nullptr;
}

const OpCall* OpCall::current() {
  return outermost_call;
}

NestedLaunches::NestedLaunches() : was_active_(std::exchange(is_launching, true)) {}

NestedLaunches::~NestedLaunches() {
  is_launching = was_active_;
}

bool NestedLaunches::is_active() {
  return is_launching;
}

void add_observer(std::shared_ptr<LaunchObserver> observer) {
  const std::lock_guard lock(observers_mutex);
  observers.push_back(std::move(observer));
  detail::has_observers = true;
}

void remove_observer(const LaunchObserver* observer) {
  const std::lock_guard lock(observers_mutex);
  std::erase_if(observers, [&](const auto& other) { return other.get() == observer; });
  detail::has_observers = !observers.empty();
}

void detail::launch_observed(Launch launch, c10::function_ref<void(Launch*)> run) {
  driver();  // Throws in a forked child, where the lock may be held for good.
  std::unique_lock lock(observers_mutex);
  const std::vector<std::shared_ptr<LaunchObserver>> watching = observers;
  lock.unlock();

  launch.is_nested = is_launching;
  const NestedLaunches on_its_behalf;
  for (const auto& observer : watching) observer->before(launch);
  if (!launch.is_skipped) run(&launch);
  if (launch.is_skipped) launch.replay = [](c10::Stream) {};
  for (const auto& observer : watching) observer->after(launch);
}

}  // namespace mydev
