// Every way in which a lower layer calls a higher one. Each pointer is set once by the layer that
// its comment names, or while a tool is on, and is null or harmless until then.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <compare>
#include <functional>

namespace c10 {
struct IValue;
class OperatorHandle;
}  // namespace c10

namespace mydev {

class Capture;
struct Block;
struct OrderObserver;
struct Signature;

// How long one step of a wait may block.
constexpr uint32_t kPollMilliseconds = 50;

// A line of the user's program.
struct Site {
  const std::string* file = nullptr;  // Null if it is not known. The text is never freed.
  int line = 0;

  auto operator<=>(const Site&) const = default;
};

// The frames of the user's program. Only the Python layer knows what it holds.
using Stack = std::shared_ptr<c10::GatheredContext>;

// A bug that the sanitizer has found.
struct Finding {
  std::string problem;
  std::vector<std::pair<std::string, Site>> steps;
  std::string advice;
};

using Comparison = std::function<void(const c10::IValue& results)>;

namespace callbacks {

// From torch/: the capture that a stream takes part in, or null.
inline std::shared_ptr<Capture> (*find_capture)(c10::Stream) = nullptr;

// From tools/: the sanitizer. It must live as long as the process.
inline std::atomic<OrderObserver*> order_observer = nullptr;

// From tools/: a dry run. run_dry() either calls `run`, or puts results with no values on the stack
// and returns true.
inline bool (*run_dry)(const c10::OperatorHandle&, const Signature&,
                       std::vector<c10::IValue>& stack, c10::function_ref<void()> run) = nullptr;
inline void (*block_allocated)(const Block&) = nullptr, (*block_freeing)(const Block&) = nullptr;
inline void (*cache_emptied)() = nullptr;

// The rest are from python/. They may take the GIL, so hold no lock when you call them.

// Calls is_over() until it returns true. Python's lets other threads run, and throws on Ctrl-C.
inline void (*wait_until)(c10::function_ref<bool()> is_over) = [](auto is_over) {
  while (!is_over()) {
  }
};
// The line that this thread is at.
inline Site (*user_site)() = [] { return Site{}; };
// For the memory history.
inline std::atomic<Stack (*)()> stack_of_allocation = nullptr, stack_of_free = nullptr;
// Throws the finding as a Python exception.
inline void (*report)(const Finding&) = nullptr;
// MYDEV_COMPARE. It gets a native op's arguments before the kernel runs, and returns what to call
// with the results. For a backward, `grad` is not None, and the results are gradients.
inline Comparison (*start_comparison)(const std::string& op, c10::ArrayRef<c10::IValue> arguments,
                                      const c10::IValue& grad) = nullptr;
// Runs an op as other ops, all of which the driver has kernels for. Returns false, and leaves the
// stack alone, if it can't.
inline bool (*decompose)(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack) = nullptr;

}  // namespace callbacks
}  // namespace mydev
