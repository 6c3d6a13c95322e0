#include "memory/allocator.h"

#include "core/capture.h"
#include "core/stand_in.h"
#include "memory/block_cache.h"
#include "memory/pool.h"
#include "memory/sharing.h"
#include "memory/transfer.h"

namespace mydev {
namespace {

void free_block(void* context) {
  if (in_bad_fork()) return;
  auto* block = static_cast<Block*>(context);
  // A sole owner, as nearly all are, has no one to race with.
  if (block->owners.load(std::memory_order_acquire) != 1 && --block->owners != 0) return;
  block->owners.store(1, std::memory_order_relaxed);
  observe_order([&](OrderObserver& observer) { observer.freeing(*block); });
  if (callbacks::block_freeing != nullptr) callbacks::block_freeing(*block);
  if (block->stand_in) stop_sharing(*block);
  BlockCache::of(block->segment->device).free(block);
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return mydev::allocate(current_stream(-1), size); }

  void copy_data(void* to, const void* from, size_t size) const override {
    if (size != 0) copy_on_device(current_stream(locate(to, size).segment->device), to, from, size);
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) BlockCache::of(i).release_unused();
    if (callbacks::cache_emptied != nullptr) callbacks::cache_emptied();
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    handle_of(stream);  // Throws now, and not when the block is freed, if it is no stream of ours.
    if (Block* block = block_of(data)) {
      BlockCache::of(block->segment->device).record_stream(block, stream);
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    return BlockCache::of(device).with_stats([](Stats& stats) { return stats.counters(); });
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    BlockCache::of(device).with_stats([](Stats& stats) { stats.reset_accumulated(); });
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    BlockCache::of(device).with_stats([](Stats& stats) { stats.reset_peaks(); });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const size_t total = device_info(device).total_memory;
    uint64_t free = total;
    if (driver_table().memory_free != nullptr) check(driver().memory_free(resolve(device), &free));
    const size_t used = context_bytes + getDeviceStats(device).reserved_bytes[0].current;
    return {std::min<size_t>(free, total - std::min(used, total)), total};
  }
};

}  // namespace

c10::DeviceAllocator* device_allocator() {
  static auto* const allocator = new Allocator;
  return allocator;
}

c10::DataPtr allocate(c10::Stream stream, size_t size) {
  if (size == 0) return {nullptr, stream.device()};
  const std::shared_ptr<Capture> capture = Capture::of(stream);
  const PoolId pool = capture ? capture->pool() : thread_pool(stream.device_index());
  Block* block = BlockCache::of(stream.device_index()).allocate(pool, stream, size);
  observe_order([&](OrderObserver& observer) { observer.allocated(*block); });
  if (callbacks::block_allocated != nullptr) callbacks::block_allocated(*block);
  return {block->address(), block, free_block, stream.device()};
}

c10::intrusive_ptr<c10::StorageImpl> make_storage(c10::DataPtr data, size_t size) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(),
                                               static_cast<int64_t>(size), std::move(data),
                                               device_allocator(), /*resizable=*/true);
}

void resize_storage(c10::StorageImpl& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::Stream stream = current_stream(storage.device().index());
  c10::DataPtr fresh = allocate(stream, size);
  if (const size_t kept = std::min(size, storage.nbytes()); kept != 0) {
    copy_on_device(stream, fresh.get(), storage.data(), kept);
    device_allocator()->recordStream(storage.data_ptr(), stream);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

c10::DataPtr share(const c10::DataPtr& data, void* address, c10::Device device) {
  Block* block = block_of(data);
  if (block == nullptr) return {address, device};
  ++block->owners;
  return {address, block, free_block, device};
}

Block* block_of(const c10::DataPtr& data) {
  if (Block* block = data.cast_context<Block>(free_block)) return block;
  // DLPack puts a context of its own around ours.
  if (data.get() == nullptr) return nullptr;
  return BlockCache::of(locate(data.get(), 1).segment->device).block_at(data.get());
}

Place locate(const c10::DataPtr& data, size_t size) {
  if (const Block* block = data.cast_context<Block>(free_block)) {
    return block->stand_in ? Place{block->stand_in.get(), 0} : Place{block->segment, block->offset};
  }
  return locate(data.get(), size);
}

}  // namespace mydev
