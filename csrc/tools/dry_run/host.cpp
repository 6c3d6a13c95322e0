#include "tools/dry_run/host.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <set>

#include "memory/segment.h"
#include "tools/dry_run/call.h"
#include "tools/dry_run/values.h"
#include "tools/gate.h"

namespace mydev::dry_run {
namespace {

constexpr size_t kHostRoom = 512 << 20, kMostDrawn = 1 << 30;

// Ops with a CPU kernel that touch no value. Views are known by their schemas.
const std::set<std::string_view> kWithoutValues = {
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::empty",
    "aten::empty_strided",        "aten::is_set_to",         "aten::set_"};
// Composite ops that compute on the CPU's memory themselves.
const std::set<std::string_view> kAlsoComputing = {"aten::copy_", "aten::convolution",
                                                   "aten::convolution_backward"};

thread_local HostLimit* host_limit = nullptr;
std::mutex host_mutex;
c10::Allocator* usual_allocator = nullptr;
// By address, since oneDNN frees by that alone.
auto& lazy_blocks = *new std::unordered_map<void*, c10::DataPtr>;
auto& real_storages =
    *new std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, size_t>>;

void free_lazy(void* address) {
  std::unique_lock lock(host_mutex);
  const auto pages = lazy_blocks.extract(address);
  lock.unlock();
  if (!pages) usual_allocator->raw_deallocate(address);
}

// malloc() refuses more than the machine has, and may give memory that is in RAM already.
struct LazyAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (host_limit != nullptr && size > host_limit->bytes) {
      host_limit->was_met = true;
      TORCH_CHECK(false, "a dry run has no RAM for ", size, " bytes");
    }
    if (size <= kLargestReal) return usual_allocator->allocate(size);
    c10::DataPtr pages = lazy_pages(size);
    void* address = pages.get();
    const std::lock_guard lock(host_mutex);
    lazy_blocks.emplace(address, std::move(pages));
    return {address, address, free_lazy, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_lazy; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

bool computes_on_cpu(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.starts_with("aten::") && op.hasSchema() && !kWithoutValues.contains(name) &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || kAlsoComputing.contains(name));
}

}  // namespace

void take_over_the_host() {
  usual_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new LazyAllocator, std::numeric_limits<uint8_t>::max());
  pthread_atfork([] { host_mutex.lock(); }, [] { host_mutex.unlock(); },
                 [] { host_mutex.unlock(); });

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = *dispatcher.findOp(name);
    if (!computes_on_cpu(op)) continue;
    replace_kernel(
        op, c10::DispatchKey::CPU,
        [stock = op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU),
         signature = std::make_shared<LazySignature>()](
            const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
          const auto run_stock = [&] { stock.callBoxed(op, keys, stack); };
          if (at::in_parallel_region()) return run_stock();
          run_on_host(op, signature->of(op), *stack, run_stock);
        });
  }
}

bool host_has_room_for(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const std::lock_guard lock(host_mutex);
  std::erase_if(real_storages, [](const auto& entry) { return entry.first.expired(); });
  size_t total = storage.nbytes();
  for (const auto& [other, size] : real_storages) {
    if (other._unsafe_get_target() == storage.unsafeGetStorageImpl()) return true;
    total += size;
  }
  if (total <= kHostRoom)
    real_storages.emplace_back(storage.getWeakStorageImpl(), storage.nbytes());
  return total <= kHostRoom;
}

bool host_has_time_to_draw(const at::Tensor& tensor) {
  static std::atomic<size_t> drawn = 0;
  return (drawn += tensor.nbytes()) <= kMostDrawn;
}

bool give_up_ram(const c10::Storage& storage) {
  return storage.data_ptr().get_deleter() == free_lazy &&
         madvise(storage.mutable_data(), storage.nbytes(), MADV_DONTNEED) == 0;
}

HostLimit::HostLimit(size_t bytes) : bytes(bytes), outer_(std::exchange(host_limit, this)) {}

HostLimit::~HostLimit() {
  host_limit = outer_;
}

}  // namespace mydev::dry_run
