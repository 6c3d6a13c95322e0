#include "bridge/redirect.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/complex.h>
#include <c10/util/flat_hash_map.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>
#include <thread>

#include "core/activation.h"
#include "core/stand_in.h"
#include "core/stream.h"
#include "core/stream_lock.h"
#include "memory/allocator.h"
#include "memory/block.h"

namespace mydev {
namespace {

// Every bridged op takes this twice, for a few instructions; a mutex costs several times as much.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

thread_local std::optional<c10::Stream> target;
c10::Allocator* stock = nullptr;

// oneDNN frees by address alone (raw_deallocate), so a DataPtr's context can't say who owns the
// memory. This table does, also for a buffer that a library frees later or on another thread.
SpinLock mutex;
auto& owners = *new ska::flat_hash_map<void*, c10::DataPtr>;

c10::DataPtr take_owner(void* host) {
  const std::lock_guard lock(mutex);
  const auto found = owners.find(host);
  if (found == owners.end()) return {};
  c10::DataPtr owner = std::move(found->second);
  owners.erase(found);
  return owner;
}

void release(void* host) {
  if (!take_owner(host)) stock->raw_deallocate(host);
}

struct RedirectingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    // A card has no copy of a number that a kernel converts; see Note [A card's memory].
    if (!target || size <= (counts_as_card ? sizeof(c10::complex<double>) : 0))
      return stock->allocate(size);
    c10::DataPtr owner = mydev::allocate(*target, size);
    // A custom op may just have queued work on this block and freed it.
    drain(*target);
    void* host = locate(owner, size).on_host();
    const std::lock_guard lock(mutex);
    owners.emplace(host, std::move(owner));
    return {host, host, release, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

// A forked child can't use the device, and would keep an old copy of every page that the parent
// goes on to write. So it inherits only the segments that CPU tensors and libraries still point
// into. A driver's mapping may be part of a larger one, so only whole pages are left out.
void advise_unless_in_use(int advice) {
  // A kernel that forks still uses its operands.
  if (!device_was_used() || in_bad_fork() || StreamLock::is_held()) return;
  std::set<const Segment*> in_use;
  for (const auto& [key, owner] : owners) {
    in_use.insert(static_cast<const Block*>(owner.get_context())->segment);
  }
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for_each_segment([&](const Segment& segment) {
    if (segment.host == nullptr || in_use.contains(&segment)) return;
    const auto first = reinterpret_cast<uintptr_t>(segment.host);
    const uintptr_t begin = (first + page - 1) / page * page;
    const uintptr_t end = (first + segment.size) / page * page;
    madvise(reinterpret_cast<void*>(begin), end - begin, advice);
  });
}

MYDEV_ON_ACTIVATE(kBridge) {
  stock = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new RedirectingAllocator, std::numeric_limits<uint8_t>::max());
  // A forked child that keeps to the CPU still frees through release().
  pthread_atfork([] { mutex.lock(), advise_unless_in_use(MADV_DONTFORK); },
                 [] { advise_unless_in_use(MADV_DOFORK), mutex.unlock(); }, [] { mutex.unlock(); });
}

}  // namespace

Redirect::Redirect(std::optional<c10::Stream> stream) : outer_(std::exchange(target, stream)) {}

Redirect::~Redirect() {
  target = outer_;
}

c10::DataPtr take_redirected(c10::DataPtr& host) {
  if (host.get_deleter() != release) return {};
  return take_owner(host.release_context());
}

c10::DataPtr keep_on_host(const c10::DataPtr& device, void* host) {
  c10::DataPtr owner = share(device, host, c10::DeviceType::CPU);
  if (owner.get_context() == nullptr) return owner;
  // Two aliases may have one address, so each gets a key of its own.
  void* key = new char;
  const std::lock_guard lock(mutex);
  owners.emplace(key, std::move(owner));
  return {host, key, [](void* key) { take_owner(key), delete static_cast<char*>(key); },
          c10::DeviceType::CPU};
}

}  // namespace mydev
