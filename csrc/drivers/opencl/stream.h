// A stream is an in-order command queue, and an event is its latest marker.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "drivers/opencl/api.h"

struct MydevStreamImpl {
  explicit MydevStreamImpl(MydevDevice device);
  ~MydevStreamImpl();

  // Queues function(queue, arguments..., no events to wait for), and returns its event.
  template <class Function, class... Arguments>
  opencl::Event enqueue(const char* name, Function function, Arguments... arguments) {
    return submit(name, [&](opencl::RawEvent* event) {
      return function(queue_, arguments..., 0, nullptr, event);
    });
  }
  void wait_for(const opencl::Event& event);

  // Once the event is done, the next is_done() calls `inspect`, which throws a kernel's failure.
  void inspect_after(opencl::Event event, std::function<void()> inspect);

  // Also reports the first failure of finished work.
  bool is_done();
  void finish();

 private:
  opencl::Event submit(const char* name, const std::function<opencl::Code(opencl::RawEvent*)>&);

  opencl::Queue queue_;
  std::mutex mutex_;
  opencl::Event last_;
  std::deque<std::pair<opencl::Event, std::function<void()>>> inspections_;
};

struct MydevEventImpl {
  void record(MydevStream stream);
  // Null if it was never recorded.
  opencl::Event latest();

 private:
  std::mutex mutex_;
  opencl::Event marker_;
};

namespace opencl {

// A null event is done.
bool is_done(const Event& event);
void wait(const Event& event);
uint64_t end_nanoseconds(const Event& event);

void finish_all_streams();

}  // namespace opencl
