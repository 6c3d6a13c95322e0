// Gathers and scatters: one work-item per element that moves.

#include "drivers/opencl/bad_index.h"

namespace opencl {
namespace {

constexpr const char* kFollow = R"(
#define FOLLOW(name, k)                                              \
  {                                                                  \
    const int dim = moved_view.ndim + k;                             \
    const long size = table_view.sizes[dim], index = AT(name, i);    \
    if (index >= size || index < (wraps ? -size : 0)) {              \
      REPORT(index, size);                                           \
      return;                                                        \
    }                                                                \
    table += (index < 0 ? index + size : index) * table_view.strides[dim]; \
  }
)";

// OpenCL 1.2 has no atomic addition of floats.
constexpr const char* kAddAtomically = R"(
#if DTYPE == 4
#define BITS uint
#define EXCHANGE atomic_cmpxchg
#else
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define BITS ulong
#define EXCHANGE atom_cmpxchg
#endif
void add_atomically(global T* total, T term) {
  union { T value; BITS bits; } old = {0}, sum;
  for (;;) {
    sum.value = SUM(old.value, term);
    const BITS found = EXCHANGE((global BITS*)total, old.bits, sum.bits);
    if (found == old.bits) return;
    old.bits = found;
  }
}
)";

// Several work-items may write one element. OpenCL 1.2 has no atomics for the smaller types.
constexpr const char* kPutAtomically = R"(
#if DTYPE == 8
#define PUT atomic_xchg
#elif DTYPE == 1 && defined(cl_khr_int64_base_atomics)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define PUT atom_xchg
#else
#define PUT(place, value) *place = value
#endif
)";

// `move` is a statement about *table and AT(moved, i).
std::function<void(Call&)> indexing(bool table_is_first, const std::string& move,
                                    const std::string& helpers = "") {
  return [=](Call& call) {
    const std::vector<Operand>& all = call.operands;
    const Operand &table = table_is_first ? all.front() : all.back(),
                  &moved = table_is_first ? all.back() : all.front();
    std::string parameters, steps;
    std::vector<Argument> arguments{table, moved, moved.count(), call.integer(0)};
    for (size_t k = 0; k + 2 < all.size(); ++k) {
      const std::string name = "index" + std::to_string(k);
      parameters += "IN(long, " + name + "), ";
      steps += "  FOLLOW(" + name + ", " + std::to_string(k) + ")\n";
      arguments.push_back(all[k + 1]);
    }
    const std::string source = helpers + kReportSource + kFollow +
                               "KERNEL(OUT(T, table), OUT(T, moved), long count, long wraps, " +
                               parameters +
                               "OUT(long, note)) {\n  EACH(count);\n  table += table_view.offset + "
                               "distance_in(&table_view, moved_view.ndim, i);\n" +
                               steps + "  " + move + ";\n}\n";
    with_note(
        call,
        [&](const Operand& note) {
          arguments.push_back(note);
          call.run(source, groups_for(moved.count()), arguments);
        },
        [](int64_t index, int64_t size) {
          return "index " + std::to_string(index) + " is out of bounds for a dimension with size " +
                 std::to_string(size);
        });
  };
}

const Offer kIndexing[] = {
    {MYDEV_GATHER, kBits, indexing(true, "AT(moved, i) = *table"), note_of},
    {MYDEV_SCATTER, kBits, indexing(false, "PUT(table, AT(moved, i))", kPutAtomically), note_of},
    {MYDEV_SCATTER_ADD, kFloats + kLong,
     indexing(false, "add_atomically(table, AT(moved, i))", kAddAtomically), note_of},
};

}  // namespace
}  // namespace opencl
