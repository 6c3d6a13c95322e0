// The one point that all work on the device passes. Tools watch it; ops know nothing of them.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>
#include <c10/util/DimVector.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace c10 {
struct IValue;
class OperatorHandle;
struct StorageImpl;
}  // namespace c10

namespace mydev {

// Bytes of device memory (by opaque address) or of host memory.
struct Range {
  const void* address = nullptr;
  size_t size = 0;
  bool on_host = false;

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(address); }
  uintptr_t end() const { return begin() + size; }
  bool meets(const Range& other) const {
    return std::max(begin(), other.begin()) < std::min(end(), other.end());
  }
};

// An operand of a launch: a tensor's elements, or with no sizes all of the range.
struct Region : Range {
  // How many of the values that it holds before the launch go into the results.
  enum class Needs { kNothing, kSome, kAll };

  c10::ScalarType dtype = c10::ScalarType::Byte;
  c10::DimVector sizes{}, strides{};
  Needs needs = Needs::kNothing;
  c10::ScalarType holds = c10::ScalarType::Undefined;  // Of a tensor that goes as bytes, its dtype.
  bool may_keep_values = false;  // Of a write that may leave some elements as they were.
  c10::StorageImpl* host_storage = nullptr;  // Of a CPU tensor. It lasts for the launch.
};

struct Launch {
  enum class Kind { kKernel, kCopy, kBridged, kCompiled, kCollective };

  Kind kind;
  std::string name;
  c10::Stream stream;
  std::vector<Region> reads{};  // Some may be empty.
  // A bridged op's results exist only once it has run, so only after() sees them here.
  std::vector<Region> writes{};
  std::vector<c10::ScalarType> dtypes{};  // Of the operands, where the launch knows them.
  bool means_non_finite = false;          // As when it is given -inf to fill a mask with.
  // A bridged call. The arguments last for before() only.
  const c10::OperatorHandle* op = nullptr;
  const c10::IValue* arguments = nullptr;
  // Made on behalf of another launch or of an observer, as the copies around an unmapped op are.
  bool is_nested = false;
  // If an observer sets this in before(), the work is not done.
  bool is_skipped = false;

  // If an observer sets wants_replay in before(), after() finds a function that launches the same
  // work again, on the same addresses. The stream that it gets is the current one.
  using Replay = std::function<void(c10::Stream)>;
  bool wants_replay = false;
  Replay replay{};
};

inline bool wants_replay(const Launch* launch) {
  return launch != nullptr && launch->wants_replay;
}

// While one lives, this thread's launches are the work of one call of a native op.
struct OpCall {
  OpCall(const std::string& name, c10::ScalarType dtype);
  OpCall(const OpCall&) = delete;
  ~OpCall();

  // The outermost one, or null.
  static const OpCall* current();

  const std::string& name;
  const c10::ScalarType dtype;
  const uint64_t serial;  // Unique within the thread, and never 0.
};

// While one lives, this thread's launches are nested.
class NestedLaunches {
 public:
  NestedLaunches();
  NestedLaunches(const NestedLaunches&) = delete;
  ~NestedLaunches();

  static bool is_active();

 private:
  bool was_active_;
};

// Called on the launching thread, whichever that is.
struct LaunchObserver {
  virtual ~LaunchObserver() = default;
  // Throwing refuses the launch.
  virtual void before(Launch&) {}
  // The work has been queued, or is done. Not called if the launch threw.
  virtual void after(Launch&) {}
};

void add_observer(std::shared_ptr<LaunchObserver> observer);
void remove_observer(const LaunchObserver* observer);

namespace detail {
inline std::atomic<bool> has_observers = false;
void launch_observed(Launch launch, c10::function_ref<void(Launch*)> run);
}  // namespace detail

inline bool launches_are_observed() {
  return detail::has_observers.load(std::memory_order_relaxed);
}

// Calls run(nullptr) if nobody is watching. Otherwise describe() gives the Launch, and run gets a
// pointer to it.
template <class Describe, class Run>
void launch(const Describe& describe, const Run& run) {
  if (launches_are_observed()) [[unlikely]] {
    return detail::launch_observed(describe(), run);
  }
  run(nullptr);
}

}  // namespace mydev
