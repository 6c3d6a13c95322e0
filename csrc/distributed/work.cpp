#include "distributed/work.h"

#include <c10/core/StreamGuard.h>

#include <list>
#include <map>

#include "bridge/sparse.h"
#include "runtime/allocator.h"
#include "runtime/event.h"
#include "runtime/host_wait.h"
#include "runtime/kernel.h"

namespace mydev {
namespace {

using c10::ivalue::Future;
using FuturePtr = c10::intrusive_ptr<Future>;

// Calls then() on the thread that completes the last future.
void when_all(const std::vector<FuturePtr>& futures, const std::function<void()>& then) {
  const auto left = std::make_shared<std::atomic<size_t>>(futures.size() + 1);
  const auto count = [left, then] {
    if (--*left == 0) then();
  };
  for (const FuturePtr& future : futures) future->addCallback([count](Future&) { count(); });
  count();
}

class DeviceWork : public c10d::Work {
 public:
  DeviceWork(Staging staging, const std::vector<at::Tensor>& results, c10::Stream stream)
      : staging_(std::move(staging)), end_(stream) {
    for (const at::Tensor& result : results) {
      results_.push_back(is_sparse(result) ? result : result.tensor_data());
    }
  }

  std::vector<at::Tensor> result() override { return results_; }

  // wait() ends with this.
  void synchronize() override {
    end_.block(current_stream(end_.stream().device_index()));
    Work::synchronize();
  }

 protected:
  Staging staging_;
  std::vector<at::Tensor> results_;
  Event end_;
};

class Collective final : public DeviceWork {
 public:
  using DeviceWork::DeviceWork;

  void end_after(std::vector<FuturePtr> own, const FuturePtr& earlier) {
    std::vector<FuturePtr> all = own;
    if (earlier) all.push_back(earlier);
    when_all(all, [self = c10::intrusive_ptr<Collective>::reclaim_copy(this), own] {
      std::exception_ptr failure;
      try {
        for (const FuturePtr& future : own) future->waitAndThrow();
        self->staging_.finish();
      } catch (...) {
        failure = std::current_exception();
      }
      self->finish(failure);
      self->ended->markCompleted();
    });
  }

  bool isCompleted() override { return Work::isCompleted() && end_.query(); }

  // A future that knows its device orders its waiters and callbacks after the stream that was
  // current when it completed.
  FuturePtr getFuture() override {
    const auto future = c10::make_intrusive<Future>(c10::ListType::ofTensors(),
                                                    std::vector{end_.stream().device()});
    when_all({ended}, [self = c10::intrusive_ptr<Collective>::reclaim_copy(this), future] {
      if (self->exception()) return future->setError(self->exception());
      const c10::StreamGuard guard(self->end_.stream());
      future->markCompleted(self->results_);
    });
    return future;
  }

  const FuturePtr ended = c10::make_intrusive<Future>(c10::NoneType::get());
};

class PointToPoint final : public DeviceWork {
 public:
  PointToPoint(WorkPtr work, Staging staging, const Exchange& exchange, c10::Stream stream)
      : DeviceWork(std::move(staging), exchange.results, stream), work_(std::move(work)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    // A second wait on Gloo's work would be for a second message.
    if (!isCompleted()) {
      if (!work_->wait(timeout)) return false;
      staging_.finish();
      finish();
    }
    synchronize();
    return true;
  }

  int sourceRank() const override { return work_->sourceRank(); }
  void abort() override { work_->abort(); }

 private:
  WorkPtr work_;
};

// The collectives that may not have ended, oldest first.
class InFlight {
 public:
  c10::Stream stream_of(const void* group, c10::DeviceIndex device) {
    const std::lock_guard lock(mutex_);
    const auto found = streams_.find({group, device});
    if (found != streams_.end()) return found->second;
    return streams_.emplace(std::pair(group, device), stream_from_pool(device, true)).first->second;
  }

  void wait_for_users_of(const Launch& launch) {
    std::vector<FuturePtr> users;
    {
      const std::lock_guard lock(mutex_);
      entries_.remove_if([](const Entry& entry) { return entry.ended->completed(); });
      for (const auto& [group, reads, writes, ended] : entries_) {
        if (overlap(writes, launch.reads) || overlap(writes, launch.writes) ||
            overlap(reads, launch.writes)) {
          users.push_back(ended);
        }
      }
    }
    for (const FuturePtr& user : users) user->wait();
  }

  // Returns the end of the group's previous collective, or null.
  FuturePtr add(const void* group, const Launch& launch, FuturePtr ended) {
    const std::lock_guard lock(mutex_);
    const auto previous =
        std::ranges::find(entries_.rbegin(), entries_.rend(), group, &Entry::group);
    const FuturePtr earlier = previous == entries_.rend() ? nullptr : previous->ended;
    entries_.push_back({group, launch.reads, launch.writes, std::move(ended)});
    return earlier;
  }

 private:
  struct Entry {
    const void* group;
    std::vector<Region> reads, writes;
    FuturePtr ended;
  };

  static bool overlap(const std::vector<Region>& some, const std::vector<Region>& others) {
    return std::ranges::any_of(some, [&](const Range& a) {
      return std::ranges::any_of(others, [&](const Range& b) { return a.meets(b); });
    });
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
  std::map<std::pair<const void*, c10::DeviceIndex>, c10::Stream> streams_;
};

auto& in_flight = *new InFlight;

c10::DeviceIndex device_of(const Exchange& exchange) {
  std::optional<c10::Device> device;
  for (const auto* tensors : {&exchange.reads, &exchange.writes}) {
    for (const at::Tensor& tensor : *tensors) {
      TORCH_CHECK(!device || tensor.device() == *device, exchange.name,
                  ": Expected all tensors to be on the same device, but found at least two "
                  "devices, ",
                  *device, " and ", tensor.device(), "!");
      device = tensor.device();
    }
  }
  return resolve(device);
}

// Also keeps the cache from reusing the memory until the stream is past it.
std::vector<Region> regions_used_on(c10::Stream stream, const std::vector<at::Tensor>& tensors) {
  std::vector<Region> regions;
  for (const at::Tensor& tensor : tensors) {
    for (const at::Tensor& part : is_sparse(tensor) ? members_of(tensor) : Members{tensor}) {
      regions.push_back(region_of(part));
      device_allocator()->recordStream(part.storage().data_ptr(), stream);
    }
  }
  return regions;
}

}  // namespace

WorkPtr launch_exchange(const Exchange& exchange,
                        c10::function_ref<std::vector<WorkPtr>(Staging&)> start) {
  const c10::Stream current = current_stream(device_of(exchange));
  forbid_in_capture(current, exchange.name);
  const c10::Stream side = exchange.is_point_to_point
                               ? stream_from_pool(current.device_index(), true)
                               : in_flight.stream_of(exchange.group, current.device_index());
  Launch described{Launch::Kind::kCollective, exchange.name, side,
                   regions_used_on(side, exchange.reads), regions_used_on(side, exchange.writes)};
  if (exchange.name.find("reduce") != std::string::npos) {
    // A reduction with no inputs of its own works in place.
    for (Region& region : described.reads.empty() ? described.writes : described.reads) {
      region.needs = Region::Needs::kSome;
    }
  }
  in_flight.wait_for_users_of(described);
  drain(current);  // So that its failures are thrown here.
  Event(current).block(side);

  Staging staging(side);
  std::vector<WorkPtr> works;
  launch([&] { return described; }, [&](Launch*) { works = start(staging); });
  if (exchange.is_point_to_point) {
    return c10::make_intrusive<PointToPoint>(works.at(0), std::move(staging), exchange, side);
  }
  const auto work = c10::make_intrusive<Collective>(std::move(staging), exchange.results, side);
  std::vector<FuturePtr> futures;
  for (const WorkPtr& part : works) futures.push_back(part->getFuture());
  work->end_after(std::move(futures), in_flight.add(exchange.group, described, work->ended));
  return work;
}

}  // namespace mydev
