#pragma once

#include <memory>

#include "core/capture.h"
#include "core/order.h"
#include "core/stream.h"

namespace mydev {

class HostWork;

// A point in a stream's work.
class Event {
 public:
  enum class Timing { kOff, kOn };

  // Records the event on the stream.
  explicit Event(c10::Stream stream, Timing timing = Timing::kOff);

  // The stream must be of the same device as before.
  void record(c10::Stream stream);
  // Makes later work on the stream wait for the event.
  void block(c10::Stream stream) const;
  c10::Stream stream() const { return stream_; }
  // Both must have timing.
  double milliseconds_until(const Event& end) const;

  // These two are for the runtime's own use. They leave failures of queued work for the user's
  // next synchronisation, and wait() can't be interrupted, so it is safe under a lock.
  bool is_done() const;
  void wait() const;

  // As wait(), but Ctrl-C ends it.
  void wait_interruptibly() const;

  // These two are the user's.
  bool query() const;
  void synchronize() const;

 private:
  struct Destroy {
    void operator()(MydevEvent event) const;
  };

  void note_host_has_waited() const;
  // The capture that the event was recorded in, while that goes on.
  std::shared_ptr<Capture> capture() const;

  c10::Stream stream_;
  Mark mark_;
  std::shared_ptr<HostWork> host_work_;  // See HostWork::Awaited.
  std::weak_ptr<Capture> capture_;
  Capture::Progress progress_;
  std::unique_ptr<MydevEventImpl, Destroy> handle_;
};

}  // namespace mydev
