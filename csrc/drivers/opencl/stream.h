// A stream is an in-order command queue, and an event is its latest marker.
//
// OpenCL leaves it undefined what happens when two queues use one buffer at once, even in different
// places. So a command also waits for the last use of its buffers by another queue.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "drivers/opencl/api.h"

struct MydevBufferImpl {
  explicit MydevBufferImpl(size_t size);
  ~MydevBufferImpl();

  opencl::Memory memory;
  opencl::Queue last_user = nullptr;
  opencl::Event last_use;
};

struct MydevStreamImpl {
  using Buffers = std::vector<MydevBuffer>;

  explicit MydevStreamImpl(MydevDevice device);
  ~MydevStreamImpl();

  // Queues command(queue, where to put its event), and returns that event.
  opencl::Event submit(
      const char* name, const Buffers& buffers,
      const std::function<opencl::Code(opencl::Queue, opencl::RawEvent*)>& command);
  // The same for function(queue, arguments..., no events to wait for).
  template <class Function, class... Arguments>
  opencl::Event enqueue(const char* name, const Buffers& buffers, Function function,
                        Arguments... arguments) {
    return submit(name, buffers, [&](opencl::Queue queue, opencl::RawEvent* event) {
      return function(queue, arguments..., 0, nullptr, event);
    });
  }
  void wait_for(const opencl::Event& event);

  // Once the event is done, the next is_done() calls `inspect`, which throws a kernel's failure.
  void inspect_after(opencl::Event event, std::function<void()> inspect);

  // Also reports the first failure of finished work.
  bool is_done();
  void finish();

 private:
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
