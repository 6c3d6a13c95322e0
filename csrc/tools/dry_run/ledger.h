// A dry run's record: each allocation and free, and each place where it had to guess.
#pragma once

#include <map>
#include <vector>

#include "core/callbacks.h"

namespace mydev::dry_run {

// The user's line, and the line of a library that it called.
using Sites = std::pair<Site, Site>;

// torch_mydev/_tools/fit/ledger.py reads these as they lie in memory.
struct Entry {
  enum Kind : int64_t { kAllocation, kFree, kEmptying };
  enum Phase : int64_t { kOutsideBackward, kBackward, kRecomputing };

  Kind kind;
  int64_t device, serial, size;
  int64_t reserved;  // By the device's cache, after an allocation.
  Phase phase;
  int64_t sites;  // An index into Ledger::sites.
  int64_t requested, stream, pool;
};

enum class Guess {
  kValue,  // The host has got a value that was made up.
  kSize,   // The size of an op's result depends on such values.
};

struct Ledger {
  std::vector<Entry> entries;
  std::vector<Sites> sites;
  std::map<std::tuple<Guess, std::string, Sites>, int64_t> guesses;  // With the op, for a size.
};

void open_ledger(Sites (*find_sites)());
void enter(Entry::Kind kind, const Block& block);
void enter_emptying();
void note_guess(Guess guess, const std::string& op = "");

Ledger read_ledger();
size_t ledger_length();
// The most that any one device had allocated, and reserved, since the last call.
std::pair<int64_t, int64_t> take_peaks();
// Whether a device's allocations so far would have succeeded with only that much to reserve.
bool would_fit(c10::DeviceIndex device, size_t bytes);

}  // namespace mydev::dry_run
