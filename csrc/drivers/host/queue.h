#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace host {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A stream: tasks that run one at a time, in order, on a thread that exists while there are any.
class Queue {
 public:
  // Waking a thread takes tens of microseconds, so a task's cost decides who runs it.
  enum class Cost {
    kSmall,    // The submitter, if the queue is idle.
    kLarge,    // The worker, or a thread that waits for it and gets there first.
    kBlocking  // Only the worker: it waits for time or for an event, and waiters must time out.
  };

  ~Queue() { stop(); }

  // Returns the task's ticket. A task that runs at once throws its failure from here.
  template <class Work>
  uint64_t submit(Cost cost, Work&& work) {
    if (cost == Cost::kSmall && is_done(last_ticket())) {
      const std::lock_guard lock(mutex_);  // Keeps out other threads' tasks meanwhile.
      if (is_done(last_ticket())) {
        work();
        return 0;
      }
    }
    const Clock::time_point start = Clock::now() + (cost == Cost::kLarge ? kGrace : 0ms);
    return enqueue({std::forward<Work>(work), cost, start});
  }

  // If the task with this ticket is the last and has not started, calls add(), which says whether
  // it gave that task more to do.
  template <class Add>
  bool extend(uint64_t ticket, const Add& add) {
    const std::lock_guard lock(mutex_);
    if (tasks_.empty() || ticket != submitted_ || !add()) return false;
    tasks_.back().worker_starts_at = Clock::now() + kGrace;
    return true;
  }

  // The worker starts on what is queued with no more delay.
  void hurry();

  uint64_t last_ticket() const { return submitted_.load(std::memory_order_acquire); }
  bool is_done(uint64_t ticket) const {
    return completed_.load(std::memory_order_acquire) >= ticket;
  }
  // False if the time ran out first.
  bool wait(uint64_t ticket, std::chrono::milliseconds timeout);

  // Throws the first failure of a queued task since the last call, if there is one.
  void report_failure();

  // For blocking tasks. Both return early once this queue stops.
  void block_until(Clock::time_point deadline);
  void block_on(Queue& other, uint64_t ticket);

  // Drops the tasks that have not started, and all later ones.
  void stop();

 private:
  struct Task {
    std::function<void()> work;
    Cost cost;
    Clock::time_point worker_starts_at;
  };

  // How long the worker leaves a large task to a waiter. Most are waited for at once, by the next
  // bridged op. Its thread already has an OpenMP team, which would spin on the cores that the
  // worker's team needs. The worker looks at the queue this often, so such a task wakes nobody.
  static constexpr auto kGrace = 10ms;

  uint64_t enqueue(Task task);
  void run_next(std::unique_lock<std::mutex>& lock);
  void serve();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable progressed_;
  std::deque<Task> tasks_;
  uint64_t hurried_up_to_ = 0;
  bool running_ = false;
  bool serving_ = false;
  std::exception_ptr failure_;
  std::thread worker_;
  // Written under the mutex. They are atomic so that asking an idle queue takes no lock.
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> completed_ = 0;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopped_ = false;
};

}  // namespace host
