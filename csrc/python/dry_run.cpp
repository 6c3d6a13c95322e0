// Bindings of what torch_mydev/_tools/fit needs of the runtime.

#include "tools/dry_run/dry_run.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/sparse.h"
#include "core/stream_lock.h"
#include "memory/allocator.h"
#include "memory/block_cache.h"
#include "python/bindings.h"
#include "python/stacks.h"
#include "tools/dry_run/values.h"

namespace mydev {
namespace {

py::tuple files_and_lines(const dry_run::Sites& sites) {
  const auto file = [](const Site& site) { return site.file ? *site.file : ""; };
  return py::make_tuple(file(sites.first), sites.first.line, file(sites.second), sites.second.line);
}

// A loop may call no module and no optimizer, so Python's main thread is asked to look in.
constexpr int kAllocationsPerLook = 5'000;
py::handle looker;  // It is never released.

int look(void*) {
  if (StreamLock::is_held()) return 0;  // It is within a kernel that is written in Python.
  const auto result = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(looker.ptr()));
  return result ? 0 : -1;
}

dry_run::Sites sites_and_a_look() {
  static std::atomic<uint64_t> count = 0;
  if (++count % kAllocationsPerLook == 0 && Py_IsInitialized()) Py_AddPendingCall(look, nullptr);
  return user_and_library_sites();
}

py::tuple ledger_for_python() {
  const dry_run::Ledger ledger = dry_run::read_ledger();
  py::list sites, guesses;
  for (const dry_run::Sites& pair : ledger.sites) sites.append(files_and_lines(pair));
  for (const auto& [key, count] : ledger.guesses) {
    const auto& [guess, op, pair] = key;
    guesses.append(
        py::make_tuple(guess == dry_run::Guess::kSize, op, files_and_lines(pair), count));
  }
  const py::bytes entries(reinterpret_cast<const char*>(ledger.entries.data()),
                          ledger.entries.size() * sizeof(dry_run::Entry));
  return py::make_tuple(entries, sites, guesses);
}

// The device and serial of each block that the tensors are in.
std::vector<std::pair<int, uint64_t>> blocks_under(std::vector<at::Tensor> tensors) {
  std::vector<std::pair<int, uint64_t>> blocks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor tensor = tensors[i];
    if (!tensor.is_privateuseone() || tensor.key_set().has(c10::DispatchKey::Python)) continue;
    if (is_sparse(tensor)) {
      std::ranges::copy(members_of(tensor), std::back_inserter(tensors));
    } else if (!tensor.has_storage()) {
      continue;
    } else if (const Block* block = block_of(tensor.storage().data_ptr())) {
      blocks.emplace_back(block->segment->device, block->serial);
    }
  }
  return blocks;
}

}  // namespace

void bind_dry_run(py::module_& m) {
  using namespace dry_run;
  m.def("start_dry_run", [](size_t context, py::function look_in) {
    looker = look_in.release();
    start(context, sites_and_a_look);
  });
  m.def("read_ledger", ledger_for_python);
  m.def("ledger_length", ledger_length);
  m.def("take_peaks", take_peaks);
  m.def("would_fit", would_fit);
  m.def("overdraft", [](c10::DeviceIndex device) { return BlockCache::of(device).overdraft(); });
  m.def("allowance", [](c10::DeviceIndex device) { return BlockCache::of(device).allowance(); });
  m.def("blocks_under", blocks_under);
  m.def("has_real_values",
        [](const at::Tensor& tensor) { return values_of(tensor).kind == Values::kReal; });
  m.def("note_guessed_value", [] { note_guess(Guess::kValue); });
  m.def("leave_unread",
        [](const at::Storage& file) { leave_unread(*file.unsafeGetStorageImpl()); });
}

}  // namespace mydev
