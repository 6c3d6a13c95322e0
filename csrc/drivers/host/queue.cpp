#include "drivers/host/queue.h"

#include <utility>

namespace host {

// A worker that has run nothing for this long ends. If it ran a parallel kernel it has an OpenMP
// team of its own, and while more such threads exist than cores, every parallel op in the process
// is slower to start.
constexpr std::chrono::milliseconds kLongestIdle(50);

uint64_t Queue::enqueue(Task task) {
  std::unique_lock lock(mutex_);
  if (stopped_) return 0;
  if (!serving_) {
    if (worker_.joinable()) worker_.join();
    worker_ = std::thread([this] { serve(); });
    serving_ = true;
  }
  const Cost cost = task.cost;
  const bool wakes = cost == Cost::kBlocking || (cost == Cost::kSmall && tasks_.empty());
  tasks_.push_back(std::move(task));
  const uint64_t ticket = ++submitted_;
  if (cost == Cost::kBlocking) hurried_up_to_ = ticket;
  lock.unlock();
  if (wakes) has_work_.notify_one();
  return ticket;
}

void Queue::hurry() {
  const std::lock_guard lock(mutex_);
  hurried_up_to_ = submitted_;
  has_work_.notify_one();
}

void Queue::run_next(std::unique_lock<std::mutex>& lock) {
  std::function<void()> work = std::move(tasks_.front().work);
  tasks_.pop_front();
  running_ = true;
  lock.unlock();

  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  work = nullptr;

  lock.lock();
  if (failure && !failure_) {
    failure_ = std::move(failure);
    failed_ = true;
  }
  running_ = false;
  ++completed_;
  progressed_.notify_all();
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  Clock::time_point last_ran = Clock::now();
  while (!stopped_ && (!tasks_.empty() || Clock::now() < last_ran + kLongestIdle)) {
    const bool has_task = !running_ && !tasks_.empty();
    const Clock::time_point start =
        has_task ? tasks_.front().worker_starts_at : Clock::now() + kGrace;
    if (has_task && (completed_ < hurried_up_to_ || Clock::now() >= start)) {
      run_next(lock);
      last_ran = Clock::now();
    } else {
      has_work_.wait_until(lock, start);
    }
  }
  serving_ = false;
}

bool Queue::wait(uint64_t ticket, std::chrono::milliseconds timeout) {
  if (is_done(ticket)) return true;
  const Clock::time_point deadline = Clock::now() + timeout;
  std::unique_lock lock(mutex_);
  // Dropped work is never done. A daemon thread that woke up during the exit would abort it.
  while (!is_done(ticket)) {
    if (Clock::now() >= deadline) return false;
    if (stopped_ || running_ || tasks_.front().cost == Cost::kBlocking) {
      progressed_.wait_until(lock, deadline);
    } else {
      run_next(lock);
      if (completed_ < hurried_up_to_) has_work_.notify_one();
    }
  }
  return true;
}

void Queue::report_failure() {
  if (!failed_) return;
  const std::lock_guard lock(mutex_);
  failed_ = false;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Queue::block_until(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  progressed_.wait_until(lock, deadline, [this] { return stopped_.load(); });
}

void Queue::block_on(Queue& other, uint64_t ticket) {
  while (!stopped_ && !other.wait(ticket, std::chrono::milliseconds(20))) {
  }
}

void Queue::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  has_work_.notify_all();
  progressed_.notify_all();
  progressed_.wait(lock, [this] { return !running_; });
  std::thread worker = std::move(worker_);
  lock.unlock();
  if (worker.joinable()) worker.join();
}

}  // namespace host
