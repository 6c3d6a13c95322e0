#include "drivers/host/stream.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "drivers/host/memory.h"
#include "drivers/host/parallel.h"

namespace host {
namespace {

struct Shared {
  std::mutex mutex;
  std::set<std::shared_ptr<Queue>> queues;
  // Each device has one link a direction, on which its streams take turns.
  std::map<std::pair<MydevDevice, Direction>, Clock::time_point> link_free_at;
};

// Never destroyed, since workers may use it while the process exits.
Shared& shared() {
  static Shared* const instance = new Shared;
  return *instance;
}

// Returns when the transfer ends.
Clock::time_point book_link(MydevDevice device, Direction direction, size_t size) {
  const std::chrono::duration<double> seconds(size / runtime->link_bandwidth);
  const std::lock_guard lock(shared().mutex);
  Clock::time_point& free_at = shared().link_free_at[{device, direction}];
  free_at = std::max(free_at, Clock::now()) + std::chrono::ceil<Clock::duration>(seconds);
  return free_at;
}

}  // namespace

Queue::Cost cost_of(size_t bytes) {
  return bytes <= (size_t{4} << 20) ? Queue::Cost::kSmall : Queue::Cost::kLarge;
}

void transfer(MydevStream stream, Direction direction, void* to, const void* from, size_t size) {
  // A thread can't sleep for much less than this, so shorter transfers run at memory speed.
  constexpr double kShortestSleep = 20e-6;
  if (runtime->link_bandwidth == 0 || size / runtime->link_bandwidth < kShortestSleep) {
    stream->queue->submit(cost_of(size), [=] { copy_bytes(to, from, size); });
    return;
  }
  stream->queue->submit(Queue::Cost::kBlocking, [=] {
    const Clock::time_point end = book_link(stream->device, direction, size);
    // A copy engine leaves the cores to the computation, so this takes only one.
    std::memcpy(to, from, size);
    stream->queue->block_until(end);
  });
}

void stop_all_streams() {
  std::unique_lock lock(shared().mutex);
  const std::set<std::shared_ptr<Queue>> queues = shared().queues;
  lock.unlock();
  for (const auto& queue : queues) queue->stop();
}

}  // namespace host

MydevStreamImpl::MydevStreamImpl(MydevDevice device) : device(device) {
  const std::lock_guard lock(host::shared().mutex);
  host::shared().queues.insert(queue);
}

MydevStreamImpl::~MydevStreamImpl() {
  queue->stop();
  const std::lock_guard lock(host::shared().mutex);
  host::shared().queues.erase(queue);
}

void MydevEventImpl::record(MydevStream stream) {
  const auto time = std::make_shared<host::Clock::time_point>();
  const uint64_t ticket =
      stream->queue->submit(host::Queue::Cost::kSmall, [time] { *time = host::Clock::now(); });
  // An event may time the work, or let another stream go on.
  if (ticket != 0) stream->queue->hurry();
  const std::lock_guard lock(mutex_);
  mark_ = {stream->queue, ticket, time};
}

MydevEventImpl::Mark MydevEventImpl::latest() {
  const std::lock_guard lock(mutex_);
  return mark_;
}
