#include "bridge/redirect.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "runtime/activation.h"
#include "runtime/allocator.h"
#include "runtime/stream.h"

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
    if (!target || size == 0) return stock->allocate(size);
    c10::DataPtr owner = mydev::allocate(*target, size);
    // Another thread may just have queued work on this block and freed it.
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

MYDEV_ON_ACTIVATE(kBridge) {
  stock = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new RedirectingAllocator, std::numeric_limits<uint8_t>::max());
  // A forked child that keeps to the CPU still frees through release().
  const auto unlock = [] { mutex.unlock(); };
  pthread_atfork([] { mutex.lock(); }, unlock, unlock);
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

}  // namespace mydev
