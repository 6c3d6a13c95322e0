#include "drivers/opencl/stream.h"

#include <set>

#include "drivers/opencl/platform.h"

using namespace opencl;

namespace {

std::mutex streams_mutex;
std::mutex submit_mutex;                     // It guards the buffers' last uses.
auto& streams = *new std::set<MydevStream>;  // It is needed at exit.

}  // namespace

MydevBufferImpl::MydevBufferImpl(size_t size) {
  Code code = 0;
  memory = cl.CreateBuffer(context(), kReadWrite, size, nullptr, &code);
  check(code, "clCreateBuffer");
}

MydevBufferImpl::~MydevBufferImpl() {
  cl.ReleaseMemObject(memory);
}

MydevStreamImpl::MydevStreamImpl(MydevDevice device) {
  Code code = 0;
  queue_ = cl.CreateCommandQueue(context(), devices().at(device), kProfiling, &code);
  check(code, "clCreateCommandQueue");
  const std::lock_guard lock(streams_mutex);
  streams.insert(this);
}

MydevStreamImpl::~MydevStreamImpl() {
  cl.ReleaseCommandQueue(queue_);
  const std::lock_guard lock(streams_mutex);
  streams.erase(this);
}

Event MydevStreamImpl::submit(const char* name, const Buffers& buffers,
                              const std::function<Code(Queue, RawEvent*)>& command) {
  const std::scoped_lock lock(submit_mutex, mutex_);
  for (const MydevBuffer buffer : buffers) {
    if (const RawEvent use = buffer->last_use.get();
        use != nullptr && buffer->last_user != queue_) {
      check(cl.EnqueueBarrierWithWaitList(queue_, 1, &use, nullptr),
            "clEnqueueBarrierWithWaitList");
    }
  }
  RawEvent event = nullptr;
  check(command(queue_, &event), name);
  last_ = Event(event, cl.ReleaseEvent);
  for (const MydevBuffer buffer : buffers) {
    buffer->last_user = queue_;
    buffer->last_use = last_;
  }
  // Until a flush, nothing has to start, and another queue that waits for this one may hang.
  check(cl.Flush(queue_), "clFlush");
  return last_;
}

void MydevStreamImpl::wait_for(const Event& event) {
  if (!event) return;
  const RawEvent awaited = event.get();
  submit("clEnqueueBarrierWithWaitList", {}, [&](Queue queue, RawEvent* barrier) {
    return cl.EnqueueBarrierWithWaitList(queue, 1, &awaited, barrier);
  });
}

void MydevStreamImpl::inspect_after(Event event, std::function<void()> inspect) {
  const std::lock_guard lock(mutex_);
  inspections_.emplace_back(std::move(event), std::move(inspect));
}

bool MydevStreamImpl::is_done() {
  const std::lock_guard lock(mutex_);
  const bool done = opencl::is_done(last_);
  std::exception_ptr first;
  while (!inspections_.empty() && opencl::is_done(inspections_.front().first)) {
    try {
      inspections_.front().second();
    } catch (const Failure&) {
      if (!first) first = std::current_exception();
    }
    inspections_.pop_front();
  }
  if (first) std::rethrow_exception(first);
  return done;
}

void MydevStreamImpl::finish() {
  std::unique_lock lock(mutex_);
  const Event last = last_;
  lock.unlock();
  wait(last);
}

void MydevEventImpl::record(MydevStream stream) {
  const std::lock_guard lock(mutex_);
  marker_ = stream->enqueue("clEnqueueMarkerWithWaitList", {}, cl.EnqueueMarkerWithWaitList);
}

Event MydevEventImpl::latest() {
  const std::lock_guard lock(mutex_);
  return marker_;
}

namespace opencl {

bool is_done(const Event& event) {
  if (!event) return true;
  Code status = 0;
  check(cl.GetEventInfo(event.get(), kExecutionStatus, sizeof(status), &status, nullptr),
        "clGetEventInfo");
  if (status < 0) check(status, "a queued command");
  return status == kComplete;
}

void wait(const Event& event) {
  const RawEvent awaited = event.get();
  if (!is_done(event)) check(cl.WaitForEvents(1, &awaited), "clWaitForEvents");
}

uint64_t end_nanoseconds(const Event& event) {
  uint64_t time = 0;
  check(cl.GetEventProfilingInfo(event.get(), kEndTime, sizeof(time), &time, nullptr),
        "clGetEventProfilingInfo");
  return time;
}

void finish_all_streams() {
  const std::lock_guard lock(streams_mutex);
  for (const MydevStream stream : streams) stream->finish();
}

}  // namespace opencl
