#include "tools/dry_run/dry_run.h"

#include "core/stand_in.h"
#include "core/stream.h"
#include "memory/block.h"
#include "tools/dry_run/call.h"
#include "tools/dry_run/collectives.h"
#include "tools/dry_run/host.h"
#include "tools/dry_run/made_up.h"

namespace mydev::dry_run {
namespace {

// Copies, fills, the driver's kernels and compiled ones. call.h has the bridged ops.
class Skipper final : public LaunchObserver {
 public:
  void before(Launch& launch) override {
    if (launch.is_nested || launch.kind == Launch::Kind::kBridged) return;
    const bool overwrites = launch.kind == Launch::Kind::kCopy || launch.name == "fill";
    Values values;
    for (const Region& region : launch.reads) values |= values_of(region);
    for (const Region& region : launch.writes) {
      values |= values_of(region, overwrites);
      if (!overwrites && is_by_product(region)) values |= Values{Values::kAbsent};
    }
    launch.is_skipped = values.kind == Values::kAbsent;
    for (const Region& region : launch.writes) {
      region.on_host ? deliver(region, launch.reads.at(0), values)
                     : set_values(region, values, overwrites);
    }
  }

  // With nothing ever queued, memory may be written from the host, and given up when it is freed.
  void after(Launch& launch) override {
    if (!launch.is_skipped && launch.name != "sleep") drain(launch.stream);
  }

 private:
  // Such as dropout's mask, which is drawn from nothing that is absent.
  static bool is_by_product(const Region& written) {
    const OpCall* call = OpCall::current();
    return written.size > kLargestReal && call != nullptr && is_fractional(call->dtype);
  }

  static void deliver(const Region& to, const Region& from, Values values) {
    if (values.kind == Values::kReal) return;
    if (values.kind == Values::kAbsent) {
      if (to.host_storage != nullptr && to.host_storage->nbytes() > kLargestReal &&
          !at::isIntegralType(from.holds, /*includeBool=*/true)) {
        return set_on_host(*to.host_storage, values);
      }
      make_up_bytes(to, from.holds, values);
    }
    note_guess(Guess::kValue);
  }
};

}  // namespace

void start(size_t context, Sites (*find_sites)()) {
  TORCH_CHECK(driver_maps_memory() && driver_table().buffer_wrap != nullptr, backend_name(),
              ": a dry run needs a driver that maps and wraps host memory, and ", driver_name(),
              " does not");
  TORCH_CHECK(!device_was_used(), backend_name(), ": a dry run starts before the device is used");
  is_dry_run = true;
  context_bytes = context;
  open_ledger(find_sites);
  callbacks::run_dry = run;
  callbacks::block_allocated = [](const Block& block) { enter(Entry::kAllocation, block); };
  callbacks::block_freeing = [](const Block& block) {
    enter(Entry::kFree, block);
    forget_values(block);
  };
  callbacks::cache_emptied = enter_emptying;
  add_observer(std::make_shared<Skipper>());
  complete_collectives();
  take_over_the_host();
}

}  // namespace mydev::dry_run
