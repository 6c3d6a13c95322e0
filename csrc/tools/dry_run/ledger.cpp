#include "tools/dry_run/ledger.h"

#include <c10/core/GradMode.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

#include "memory/block_cache.h"

namespace mydev::dry_run {
namespace {

Sites (*find_sites)() = nullptr;
std::mutex ledger_mutex;
// Never destroyed, since tensors may outlive static objects.
auto& ledger = *new Ledger;
auto& site_numbers = *new std::map<Sites, int64_t>;
std::pair<int64_t, int64_t> recent_peaks;

Entry::Phase current_phase() {
  if (torch::autograd::get_current_graph_task_id() < 0) return Entry::kOutsideBackward;
  return c10::GradMode::is_enabled() ? Entry::kRecomputing : Entry::kBackward;
}

}  // namespace

void open_ledger(Sites (*finder)()) {
  find_sites = finder;
  pthread_atfork([] { ledger_mutex.lock(); }, [] { ledger_mutex.unlock(); },
                 [] { ledger_mutex.unlock(); });
}

void enter(Entry::Kind kind, const Block& block) {
  const c10::DeviceIndex device = block.segment->device;
  Entry entry{kind,
              device,
              int64_t(block.serial),
              int64_t(block.size),
              0,
              current_phase(),
              0,
              int64_t(block.requested),
              block.home->stream.id(),
              int64_t(block.home->pool)};
  if (kind == Entry::kFree) {
    const std::lock_guard lock(ledger_mutex);
    return ledger.entries.push_back(entry);
  }
  const Sites sites = find_sites();
  const int64_t allocated = BlockCache::of(device).with_stats([&](const Stats& stats) {
    entry.reserved = stats.reserved_bytes();
    return stats.allocated_bytes();
  });
  const std::lock_guard lock(ledger_mutex);
  const auto [numbered, is_new] = site_numbers.try_emplace(sites, ledger.sites.size());
  if (is_new) ledger.sites.push_back(sites);
  entry.sites = numbered->second;
  ledger.entries.push_back(entry);
  recent_peaks = {std::max(recent_peaks.first, allocated),
                  std::max(recent_peaks.second, entry.reserved)};
}

void enter_emptying() {
  Entry entry{};
  entry.kind = Entry::kEmptying;
  const std::lock_guard lock(ledger_mutex);
  ledger.entries.push_back(entry);
}

void note_guess(Guess guess, const std::string& op) {
  const Sites sites = find_sites();
  const std::lock_guard lock(ledger_mutex);
  ++ledger.guesses[{guess, op, sites}];
}

Ledger read_ledger() {
  const std::lock_guard lock(ledger_mutex);
  return ledger;
}

size_t ledger_length() {
  const std::lock_guard lock(ledger_mutex);
  return ledger.entries.size();
}

std::pair<int64_t, int64_t> take_peaks() {
  const std::lock_guard lock(ledger_mutex);
  return std::exchange(recent_peaks, {});
}

bool would_fit(c10::DeviceIndex device, size_t bytes) {
  BlockCache cache(device, bytes, /*kept_back=*/0);
  std::unordered_map<int64_t, Block*> blocks;
  for (const Entry& entry : read_ledger().entries) {
    if (entry.kind == Entry::kEmptying) cache.release_unused();
    if (entry.kind == Entry::kEmptying || entry.device != device) continue;
    if (entry.kind == Entry::kFree) {
      cache.free(blocks.extract(entry.serial).mapped());
      continue;
    }
    const c10::Stream stream(c10::Stream::UNSAFE, {kDeviceType, device}, entry.stream);
    blocks[entry.serial] = cache.allocate(entry.pool, stream, entry.requested);
    if (cache.overdraft() != 0) break;
  }
  for (const auto& [serial, block] : blocks) cache.free(block);
  cache.release_unused();
  return cache.overdraft() == 0;
}

}  // namespace mydev::dry_run
