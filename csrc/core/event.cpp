#include "core/event.h"

#include "core/callbacks.h"
#include "core/fault.h"
#include "core/host_work.h"
#include "core/tally.h"

namespace mydev {

void Event::Destroy::operator()(MydevEvent event) const {
  if (!in_bad_fork()) driver().event_destroy(event);
}

Event::Event(c10::Stream stream, Timing timing) : stream_(stream) {
  const bool is_untimed = timing == Timing::kOff && driver().event_create_untimed != nullptr;
  const auto create = is_untimed ? driver().event_create_untimed : driver().event_create;
  MydevEvent handle = nullptr;
  check(create(resolve(stream.device()), &handle));
  handle_.reset(handle);
  record(stream);
}

void Event::record(c10::Stream stream) {
  TORCH_CHECK(stream.device() == stream_.device(), "Event device ", stream_.device(),
              " does not match recording stream's device ", stream.device());
  check(driver().event_record(handle_.get(), handle_of(stream)));
  stream_ = stream;
  host_work_ = HostWork::Awaited::current();
  observe_order([&](OrderObserver& observer) { mark_ = observer.mark(stream); });
  const std::shared_ptr<Capture> ongoing = Capture::of(stream);
  capture_ = ongoing;
  if (ongoing) progress_ = ongoing->progress_of(stream);
}

std::shared_ptr<Capture> Event::capture() const {
  std::shared_ptr<Capture> capture = capture_.lock();
  return capture && capture == Capture::of(stream_) ? capture : nullptr;
}

void Event::block(c10::Stream stream) const {
  if (const auto ongoing = capture()) ongoing->join(stream, progress_);
  if (host_work_) host_work_->wait();  // A driver's queue can't wait for it.
  check(driver().stream_wait_event(handle_of(stream), handle_.get()));
  observe_order([&](OrderObserver& observer) { observer.stream_waited(stream, mark_); });
}

double Event::milliseconds_until(const Event& end) const {
  TORCH_CHECK(stream_.device() == end.stream_.device(), "elapsed_time: the events are on ",
              stream_.device(), " and ", end.stream_.device(), "; they must be on one device");
  TORCH_CHECK(is_done() && end.is_done(),
              "Both events must be completed before calculating elapsed time.");
  double milliseconds = 0;
  check(driver().event_elapsed(handle_.get(), end.handle_.get(), &milliseconds));
  return milliseconds;
}

bool Event::is_done() const {
  return check(driver().event_query(handle_.get()));
}

void Event::wait() const {
  while (!check(driver().event_synchronize(handle_.get(), kPollMilliseconds))) {
  }
}

void Event::wait_interruptibly() const {
  callbacks::wait_until(
      [&] { return check(driver().event_synchronize(handle_.get(), kPollMilliseconds)); });
}

void Event::note_host_has_waited() const {
  observe_order([&](OrderObserver& observer) { observer.host_waited(mark_); });
}

bool Event::query() const {
  if (const auto ongoing = capture()) ongoing->forbid("Event.query()");
  if (!is_done()) return false;
  note_host_has_waited();
  return true;
}

void Event::synchronize() const {
  if (const auto ongoing = capture()) ongoing->forbid("Event.synchronize()");
  throw_if_faulted();
  tally::count_wait("Event.synchronize()");
  wait_interruptibly();
  note_host_has_waited();
  report_failures(stream_.device_index());
}

}  // namespace mydev
