#include "sanitizer/sanitizer.h"

#include "runtime/block.h"
#include "runtime/capture.h"
#include "runtime/order.h"
#include "runtime/pinned_allocator.h"
#include "sanitizer/allocations.h"
#include "sanitizer/findings.h"
#include "sanitizer/host_ops.h"
#include "sanitizer/non_finite.h"

namespace mydev::sanitizer {
namespace {

using MaybeFinding = std::optional<Finding>;

class Sanitizer final : public LaunchObserver, public OrderObserver {
 public:
  static const std::shared_ptr<Sanitizer>& instance() {
    static const auto& sanitizer = *new std::shared_ptr(std::make_shared<Sanitizer>());
    return sanitizer;
  }

  void set_level(Level level) {
    const bool was_on = level_.exchange(level) != Level::kOff;
    if (was_on == (level != Level::kOff)) return;
    was_on ? remove_observer(this) : add_observer(instance());
    order_observer = was_on ? nullptr : this;
    const std::lock_guard lock(mutex_);
    allocations_ = {};
    host_memory_ = {};
    host_watch_ = nullptr;
  }

  void before(Launch& launch) override {
    if (launch.is_nested) return;
    const OpCall* call = launch.kind == Launch::Kind::kBridged ? nullptr : OpCall::current();
    Current& now = current_;
    now.origin =
        std::make_shared<Origin>(Origin::here(call ? call->name : launch.name, launch.stream));
    std::tie(now.tick, now.clock) = clocks_.launch(launch.stream);
    // On CUDA, captured work does not run, so its inputs may hold anything.
    now.has_values = Capture::of(launch.stream) == nullptr;
    if (const MaybeFinding finding = check(launch)) report(*finding);

    now.given.reset();
    if (level_ == Level::kWithNonFinite && now.has_values && computes(launch)) {
      std::vector<Region> given = launch.reads;
      std::ranges::copy_if(launch.writes, std::back_inserter(given), [&](const Region& region) {
        return region.needs != Region::Needs::kNothing || region.may_keep_values;
      });
      now.given = worst_in(given, launch.stream);
    }
  }

  void after(Launch& launch) override {
    const Current& now = current_;
    if (launch.is_nested || !now.origin) return;
    if (const MaybeFinding finding = record(launch)) report(*finding);
    if (!now.given || *now.given == NonFinite::kNan) return;
    const NonFinite made = worst_in(launch.writes, launch.stream);
    if (made > *now.given) report(non_finite(made, *now.origin));
  }

  Mark mark(c10::Stream stream) override { return std::make_shared<Clock>(clocks_.of(stream)); }

  void stream_waited(c10::Stream stream, const Mark& mark) override {
    if (mark) clocks_.stream_waited(stream, *static_cast<const Clock*>(mark.get()));
  }

  void host_waited(const Mark& mark) override {
    if (mark) clocks_.host_waited(*static_cast<const Clock*>(mark.get()));
  }

  void allocated(const Block& block) override {
    // What a kernel allocates, it fills.
    const bool is_a_kernels = NestedLaunches::is_active();
    const Range range{block.address(), block.requested};
    const Site site = is_a_kernels ? Site{} : user_site();
    const std::lock_guard lock(mutex_);
    allocations_.add({range, block.home->stream, WrittenBytes(range, is_a_kernels), site});
  }

  void freeing(const Block& block) override {
    Clock awaited = clocks_.of_host();
    for (const c10::Stream stream : block.other_streams) awaited.merge(clocks_.of(stream));
    const std::lock_guard lock(mutex_);
    allocations_.remove(block.address(), awaited);
  }

  void freeing_pinned(Range range) override {
    const std::lock_guard lock(mutex_);
    host_memory_.forget(range);
  }

 private:
  // This thread's launch, from before() to after().
  struct Current {
    std::shared_ptr<const Origin> origin;
    Tick tick;
    Clock clock;
    bool has_values;
    std::optional<NonFinite> given;

    Access access(bool writes) const { return {tick, writes, origin}; }
  };
  static thread_local Current current_;

  // A collective's results come later.
  static bool computes(const Launch& launch) {
    return launch.kind != Launch::Kind::kCopy && launch.kind != Launch::Kind::kCollective &&
           launch.name != "fill" && !launch.means_non_finite;
  }

  // Calls visit(region, writes) until it finds something.
  template <class Visit>
  static MaybeFinding first_finding(const Launch& launch, const Visit& visit) {
    for (const bool writes : {false, true}) {
      for (const Region& region : writes ? launch.writes : launch.reads) {
        // An op reads its CPU operands at once, so check_host_access() has seen those.
        if (region.size == 0 || (region.on_host && launch.kind != Launch::Kind::kCopy)) continue;
        if (MaybeFinding finding = visit(region, writes)) return finding;
      }
    }
    return std::nullopt;
  }

  static MaybeFinding check_order(const Allocation& allocation, const Region& region, bool writes) {
    const Current& now = current_;
    if (const Access* earlier = allocation.history.conflict(region, writes, now.clock)) {
      return race(*earlier, now.access(writes));
    }
    for (const Access& earlier : allocation.inherited) {
      if (writes && !now.clock.covers(earlier.tick)) {
        return reuse(earlier, now.access(writes), allocation.home);
      }
    }
    return std::nullopt;
  }

  MaybeFinding check(const Launch& launch) {
    const Current& now = current_;
    const std::lock_guard lock(mutex_);
    return first_finding(launch, [&](const Region& region, bool writes) -> MaybeFinding {
      if (region.on_host) {
        const Access* earlier = host_memory_.conflict(region, writes, now.clock);
        return earlier ? MaybeFinding(race(*earlier, now.access(writes))) : std::nullopt;
      }
      const Allocation* allocation = allocations_.find(region.address);
      if (allocation == nullptr) return std::nullopt;
      if (MaybeFinding finding = check_order(*allocation, region, writes)) return finding;
      const bool lacks = region.needs == Region::Needs::kAll ? !allocation->written.has_all(region)
                         : region.needs == Region::Needs::kSome
                             ? !allocation->written.has_any(region)
                             : false;
      if (lacks && now.has_values) return unwritten(*allocation, now.access(writes));
      return std::nullopt;
    });
  }

  // It checks the order too, for a bridged op's results, which did not exist before.
  MaybeFinding record(const Launch& launch) {
    const Current& now = current_;
    const Clock host = clocks_.of_host();
    const bool is_copy = launch.kind == Launch::Kind::kCopy || now.origin->op == "aten::copy_";
    const Allocation* source = nullptr;  // Of a copy, if it has unwritten bytes.
    const std::lock_guard lock(mutex_);
    return first_finding(launch, [&](const Region& region, bool writes) -> MaybeFinding {
      if (region.on_host) {
        if (is_pinned(region.address)) record_pinned(region, now.access(writes), host);
        return std::nullopt;
      }
      Allocation* allocation = allocations_.find(region.address);
      if (allocation == nullptr) return std::nullopt;
      if (MaybeFinding finding = check_order(*allocation, region, writes)) {
        allocation->inherited.clear();  // The op has run, so once is enough.
        return finding;
      }
      allocation->history.add(region, now.access(writes), host);
      if (!writes && is_copy && !allocation->written.has_all(region)) source = allocation;
      if (writes && source != nullptr) {
        allocation->written.add_copy(region, source->written, launch.reads.back());
      } else if (writes) {
        allocation->written.add(region);
      }
      return std::nullopt;
    });
  }

  void record_pinned(const Region& region, const Access& access, const Clock& host) {
    host_memory_.add(region, access, host);
    if (!host_watch_) host_watch_ = watch_host_ops(check_host_access);
  }

  static void check_host_access(const std::string& op, const Region& region, bool writes) {
    Sanitizer& self = *instance();
    const Clock host = self.clocks_.of_host();
    std::unique_lock lock(self.mutex_);
    const Access* found = self.host_memory_.conflict(region, writes, host);
    if (found == nullptr) return;
    const Access copy = *found;
    lock.unlock();
    const auto origin = std::make_shared<Origin>(Origin::here(op, std::nullopt));
    report(early_host_access(copy, {Tick{}, writes, origin}));
  }

  std::atomic<Level> level_ = Level::kOff;
  Clocks clocks_;
  std::mutex mutex_;  // Never held while taking the GIL, since a tensor may be freed under that.
  Allocations allocations_;
  History host_memory_;
  std::shared_ptr<void> host_watch_;
};

thread_local Sanitizer::Current Sanitizer::current_;

}  // namespace

void set_level(Level level) {
  if (!in_bad_fork()) Sanitizer::instance()->set_level(level);
}

}  // namespace mydev::sanitizer
