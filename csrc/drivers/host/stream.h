#pragma once

#include <memory>
#include <mutex>

#include "driver/mydev_driver.h"
#include "drivers/host/chain.h"
#include "drivers/host/queue.h"

struct MydevStreamImpl {
  explicit MydevStreamImpl(MydevDevice device);
  ~MydevStreamImpl();

  const MydevDevice device;
  // Shared with the events that were recorded here, which may outlive the stream.
  const std::shared_ptr<host::Queue> queue = std::make_shared<host::Queue>();
  // The latest, and its ticket.
  std::mutex chain_mutex;
  std::weak_ptr<host::Chain> chain;
  uint64_t chain_ticket = 0;
};

struct MydevEventImpl {
  // One record of the event. Recording again makes a new one, and leaves waiters on the old.
  struct Mark {
    std::shared_ptr<host::Queue> queue;
    uint64_t ticket = 0;
    std::shared_ptr<host::Clock::time_point> time;

    bool is_done() const { return !queue || queue->is_done(ticket); }
  };

  void record(MydevStream stream);
  Mark latest();

 private:
  std::mutex mutex_;
  Mark mark_;
};

namespace host {

enum class Direction { kToDevice, kToHost };

// Work on this many bytes takes about as long as handing it to another thread.
Queue::Cost cost_of(size_t bytes);

// Queues a host-device copy, which takes as long as the simulated link would.
void transfer(MydevStream stream, Direction direction, void* to, const void* from, size_t size);

void stop_all_streams();

}  // namespace host
