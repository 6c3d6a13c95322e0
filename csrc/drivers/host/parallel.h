#pragma once

#include <cstdint>
#include <exception>
#include <mutex>

#include "driver/mydev_driver.h"

namespace host {

// Set by init().
inline const MydevRuntime* runtime = nullptr;

// Calls body(begin, end) over pieces of [0, count) on torch's threads. If pieces throw, the
// exception of the first one comes out, so that a message does not depend on timing.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= grain) return body(0, count);

  struct Job {
    const Body& body;
    int64_t failed_at;
    std::exception_ptr failure{};
    std::mutex mutex{};
  } job{body, count};
  const auto piece = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      job.body(begin, end);
    } catch (...) {
      const std::lock_guard lock(job.mutex);
      if (begin > job.failed_at) return;
      job.failed_at = begin;
      job.failure = std::current_exception();
    }
  };
  runtime->parallel_for(0, count, grain, piece, &job);
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace host
