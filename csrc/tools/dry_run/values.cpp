#include "tools/dry_run/values.h"

#include <pthread.h>

#include <map>
#include <mutex>

#include "bridge/sparse.h"
#include "memory/allocator.h"
#include "memory/block_cache.h"
#include "memory/regions.h"

namespace mydev::dry_run {
namespace {

struct HostRange {
  c10::weak_intrusive_ptr<c10::StorageImpl> owner;
  Values values;
  bool is_file;
};

// Real values have no entry.
struct Tables {
  // A data loader's workers use the host's.
  Tables() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().mutex.unlock(); });
  }

  static Tables& get() {
    static auto& tables = *new Tables;
    return tables;
  }

  std::mutex mutex;
  std::unordered_map<const Block*, Values> blocks;
  std::map<const char*, HostRange, std::greater<>> host;  // By their first byte.
  size_t host_additions = 0;
};

at::ScalarType dtype_in(const Region& region) {
  return region.holds != at::ScalarType::Undefined ? region.holds : region.dtype;
}

const Block* block_under(const Region& region) {
  if (region.size == 0) return nullptr;
  return BlockCache::of(locate(region.address, 1).segment->device).block_at(region.address);
}

Values in_block(const Block* block, at::ScalarType dtype, size_t overwritten) {
  if (block == nullptr) return {};
  Values values;
  if (overwritten < block->requested) {
    Tables& tables = Tables::get();
    const std::lock_guard lock(tables.mutex);
    if (const auto found = tables.blocks.find(block); found != tables.blocks.end())
      values = found->second;
  }
  if (is_too_large(dtype, block->requested)) values.kind = Values::kAbsent;
  return values;
}

void set_in_block(const Block* block, Values values, size_t overwritten) {
  if (block == nullptr || block->state != Block::State::kAllocated) return;
  Tables& tables = Tables::get();
  const std::lock_guard lock(tables.mutex);
  if (overwritten >= block->requested) tables.blocks.erase(block);
  if (values.kind == Values::kReal) return;
  Values& held = tables.blocks[block];
  if (values.kind >= held.kind) held = values;
}

Values on_host(const c10::StorageImpl* storage, at::ScalarType dtype) {
  if (storage == nullptr || storage->nbytes() == 0) return {};
  const char* first = static_cast<const char*>(storage->data());
  Tables& tables = Tables::get();
  const std::lock_guard lock(tables.mutex);
  for (auto below = tables.host.lower_bound(first); below != tables.host.end();) {
    const auto& [start, range] = *below;
    // The weak pointer keeps the object, though not its memory.
    const c10::StorageImpl& owner = *range.owner._unsafe_get_target();
    if (range.owner.expired() || owner.data() != start) {
      below = tables.host.erase(below);
      continue;
    }
    const bool is_within = first < start + owner.nbytes();
    return is_within &&
                   (!range.is_file || (is_fractional(dtype) && storage->nbytes() > kLargestReal))
               ? range.values
               : Values{};
  }
  return {};
}

void add_host_range(c10::StorageImpl& storage, Values values, bool is_file) {
  const auto owner = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
  HostRange range{c10::weak_intrusive_ptr(owner), values, is_file};
  Tables& tables = Tables::get();
  const std::lock_guard lock(tables.mutex);
  if (++tables.host_additions % 4096 == 0) {
    std::erase_if(tables.host, [](const auto& entry) { return entry.second.owner.expired(); });
  }
  tables.host.insert_or_assign(static_cast<const char*>(storage.data()), std::move(range));
}

size_t overwritten_by(const at::Tensor& tensor, bool overwrites) {
  return overwrites && tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : 0;
}

}  // namespace

Values values_of(const Region& region, bool overwrites) {
  if (region.on_host) return on_host(region.host_storage, dtype_in(region));
  return in_block(block_under(region), dtype_in(region), overwrites ? region.size : 0);
}

Values values_of(const at::Tensor& tensor, bool overwrites) {
  Values values;
  if (is_sparse(tensor)) {
    for (const at::Tensor& member : members_of(tensor)) values |= values_of(member);
  } else if (tensor.is_cpu() && tensor.has_storage()) {
    values = on_host(tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type());
  } else if (tensor.is_privateuseone()) {
    values = in_block(block_of(tensor.storage().data_ptr()), tensor.scalar_type(),
                      overwritten_by(tensor, overwrites && !tensor.is_nested()));
  }
  return values;
}

void set_values(const Region& region, Values values, bool overwrites) {
  set_in_block(block_under(region), values, overwrites ? region.size : 0);
}

void set_values(const at::Tensor& tensor, Values values, bool overwrites) {
  if (is_sparse(tensor)) {
    for (const at::Tensor& member : members_of(tensor)) set_values(member, values);
  } else if (tensor.is_cpu() && tensor.has_storage()) {
    if (values.kind != Values::kReal && values.kind >= values_of(tensor).kind &&
        tensor.storage().nbytes() != 0) {
      set_on_host(*tensor.storage().unsafeGetStorageImpl(), values);
    }
  } else if (tensor.is_privateuseone()) {
    set_in_block(block_of(tensor.storage().data_ptr()), values,
                 overwritten_by(tensor, overwrites && !tensor.is_nested()));
  }
}

void forget_values(const Block& block) {
  // Integers that were here would hold on to RAM.
  if (block.size > kLargestReal) block.segment->give_up_ram(block.offset, block.size);
  Tables& tables = Tables::get();
  const std::lock_guard lock(tables.mutex);
  tables.blocks.erase(&block);
}

void set_on_host(c10::StorageImpl& storage, Values values) {
  add_host_range(storage, values, /*is_file=*/false);
}

void leave_unread(c10::StorageImpl& file) {
  add_host_range(file, {Values::kAbsent}, /*is_file=*/true);
}

}  // namespace mydev::dry_run
