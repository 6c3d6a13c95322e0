// Device activity for torch.profiler. Each launch is timed by a pair of events on its stream, so a
// driver needs no tracing of its own.

#define USE_KINETO
#define KINETO_NAMESPACE libkineto
#define FMT_HEADER_ONLY

#include <libkineto.h>
#include <output_base.h>
#include <time_since_epoch.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include <map>

#include "core/activation.h"
#include "core/event.h"
#include "core/launch.h"

namespace mydev {
namespace {

using libkineto::ActivityType;

// The ids of the torch ops that this thread is in, which link a launch to its op.
thread_local std::vector<uint64_t> open_ops;

int64_t trace_time() {
  return libkineto::timeSinceEpoch(std::chrono::system_clock::now());
}

struct Timed {
  ActivityType type;
  std::string name;
  c10::Stream stream;
  uint64_t op;
  size_t bytes;
  int64_t launched_at;
  int32_t thread;
  Event start;
  std::optional<Event> end{};
};

class Recorder final : public LaunchObserver {
 public:
  void before(Launch& launch) override {
    if (launch.is_nested) return;
    const bool is_copy = launch.kind == Launch::Kind::kCopy;
    current.emplace(Timed{
        is_copy ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL,
        // torch's table would merge a kernel with the op of the same name.
        is_copy
            ? launch.name
            : backend_name() + "::" + launch.name.substr(launch.name.starts_with("aten::") ? 6 : 0),
        launch.stream, open_ops.empty() ? 0 : open_ops.back(), is_copy ? launch.writes[0].size : 0,
        trace_time(), libkineto::systemThreadId(), Event(launch.stream, Event::Timing::kOn)});
  }

  void after(Launch& launch) override {
    if (launch.is_nested) return;
    current->end.emplace(launch.stream, Event::Timing::kOn);
    const std::lock_guard lock(mutex_);
    launches_.push_back(*std::exchange(current, std::nullopt));
  }

  std::vector<Timed> take() {
    const std::lock_guard lock(mutex_);
    return std::move(launches_);
  }

 private:
  static inline thread_local std::optional<Timed> current;
  std::mutex mutex_;
  std::vector<Timed> launches_;
};

// Events give only differences, so one that is recorded at a known time dates the others.
class StreamClock {
 public:
  explicit StreamClock(c10::Stream stream) : anchor_(stream, Event::Timing::kOn) {
    anchor_.wait();
    anchor_.record(stream);
    anchor_.wait();
    anchor_time_ = trace_time();
  }

  int64_t time_of(const Event& event) const {
    return anchor_time_ - static_cast<int64_t>(event.milliseconds_until(anchor_) * 1e6);
  }

 private:
  Event anchor_;
  int64_t anchor_time_;
};

class Session final : public libkineto::IActivityProfilerSession {
 public:
  ~Session() override { stop(); }

  void start() override { add_observer(recorder_); }
  void stop() override { remove_observer(recorder_.get()); }
  void pushCorrelationId(uint64_t id) override { open_ops.push_back(id); }
  void popCorrelationId() override {
    if (!open_ops.empty()) open_ops.pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](int32_t) { return nullptr; }, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_op,
                    int64_t start_time, int64_t) override {
    std::unordered_map<c10::Stream, StreamClock> clocks;
    std::set<int> devices;
    int32_t flow = 0;
    for (const Timed& launch : recorder_->take()) {
      const int device = launch.stream.device_index();
      const int64_t id = launch.stream.id();
      if (devices.insert(device).second) {
        logger.handleDeviceInfo({device, libkineto::kExceedMaxPid + device, backend_name(),
                                 backend_name() + ":" + std::to_string(device)},
                                start_time);
      }
      const auto [clock, is_new] = clocks.try_emplace(launch.stream, launch.stream);
      if (is_new)
        logger.handleResourceInfo({id, id, device, "stream " + std::to_string(id)}, start_time);

      // As on CUDA, an arrow leads from the call on the host to the work on the device.
      ++flow;
      const auto make = [&](ActivityType type, const std::string& name) -> auto& {
        buffer_->emplace_activity(buffer_->span, type, name);
        auto& activity = *buffer_->activities.back();
        activity.id = activity.flow.id = flow;
        activity.flow.type = libkineto::kLinkAsyncCpuGpu;
        activity.linked = find_op(launch.op);
        return activity;
      };
      auto& call = make(ActivityType::PRIVATEUSE1_RUNTIME, backend_name() + "Launch");
      call.device = libkineto::processId();
      call.resource = call.threadId = launch.thread;
      call.startTime = call.endTime = launch.launched_at;
      call.flow.start = true;
      call.log(logger);

      auto& work = make(launch.type, launch.name);
      work.device = device;
      work.resource = id;
      work.startTime = clock->second.time_of(launch.start);
      work.endTime = clock->second.time_of(*launch.end);
      work.addMetadata("device", device);
      work.addMetadata("stream", id);
      if (launch.bytes != 0) work.addMetadata("bytes", launch.bytes);
      work.log(logger);
    }
  }

  // processTrace names the devices and streams itself, since this interface has room for one
  // device.
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }

 private:
  std::shared_ptr<Recorder> recorder_ = std::make_shared<Recorder>();
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType>& wanted, const libkineto::Config&) override {
    if (!wanted.contains(ActivityType::CONCURRENT_KERNEL) || in_bad_fork()) return nullptr;
    return std::make_unique<Session>();
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      int64_t, int64_t, const std::set<ActivityType>& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  const std::string name_ = backend_name();
  const std::set<ActivityType> activities_ = {
      ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY, ActivityType::PRIVATEUSE1_RUNTIME};
};

MYDEV_ON_ACTIVATE(kRuntime) {
  torch::profiler::impl::RegisterPrivateUse1Profiler<Profiler>();
}

}  // namespace
}  // namespace mydev
