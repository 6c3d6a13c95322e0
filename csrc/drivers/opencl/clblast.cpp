#include "drivers/opencl/clblast.h"

#include <dlfcn.h>

#include <algorithm>
#include <optional>

namespace opencl {
namespace {

// CLBlast takes seconds to compile its kernels, which small products never earn back.
constexpr int64_t kFewestProducts = 1 << 22, kShortestSide = 16;
constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;

struct Matrices {
  int transposition;
  size_t leading;
};

// None unless the rows or the columns are dense. CLBlast counts in 32 bits.
std::optional<Matrices> as_matrices(const Operand& x) {
  int64_t last = x.offset;
  for (int dim = 0; dim < 3; ++dim) last += (x.sizes[dim] - int64_t{1}) * x.strides[dim];
  if (last > INT32_MAX) return std::nullopt;
  if (x.strides[2] == 1 && x.strides[1] >= x.sizes[2])
    return Matrices{kAsItIs, size_t(x.strides[1])};
  if (x.strides[1] == 1 && x.strides[2] >= x.sizes[1])
    return Matrices{kTransposed, size_t(x.strides[2])};
  return std::nullopt;
}

template <class T>
bool multiply_with(const char* name, const Call& call) {
#define MATRICES Memory, size_t, size_t, size_t
  using Gemm = Code(int, int, int, size_t, size_t, size_t, T, MATRICES, MATRICES, T, MATRICES,
                    size_t, Queue*, RawEvent*);
#undef MATRICES
  const Operand &a = call.operands[0], &b = call.operands[1], &addend = call.operands[2],
                &c = call.operands[3];
  const auto first = as_matrices(a), second = as_matrices(b), result = as_matrices(c);
  if (!first || !second || !result || result->transposition != kAsItIs ||
      c.count() * a.sizes[2] < kFewestProducts ||
      std::min({c.sizes[1], c.sizes[2], a.sizes[2]}) < kShortestSide) {
    return false;
  }
  static void* const library = dlopen("libclblast.so.1", RTLD_NOW | RTLD_LOCAL);
  static const auto gemm = reinterpret_cast<Gemm*>(library ? dlsym(library, name) : nullptr);
  if (gemm == nullptr) return false;

  if (addend) call.run_kernel(MYDEV_COPY, sizeof(T) == 8 ? MYDEV_INT64 : MYDEV_INT32, {addend, c});
  call.stream->submit(name, {a.buffer, b.buffer, c.buffer}, [&](Queue queue, RawEvent* event) {
    return gemm(kRowMajor, first->transposition, second->transposition, c.sizes[1], c.sizes[2],
                a.sizes[2], call.scalars[0].real, a.buffer->memory, a.offset, first->leading,
                a.strides[0], b.buffer->memory, b.offset, second->leading, b.strides[0],
                addend ? call.scalars[1].real : 0, c.buffer->memory, c.offset, result->leading,
                c.strides[0], c.sizes[0], &queue, event);
  });
  return true;
}

}  // namespace

bool multiply_in_clblast(const Call& call) {
  return call.dtype == MYDEV_FLOAT64 ? multiply_with<double>("CLBlastDgemmStridedBatched", call)
                                     : multiply_with<float>("CLBlastSgemmStridedBatched", call);
}

}  // namespace opencl
