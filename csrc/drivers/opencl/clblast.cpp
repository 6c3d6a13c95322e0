#include "drivers/opencl/clblast.h"

#include <dlfcn.h>

#include <algorithm>
#include <optional>

namespace opencl {
namespace {

// CLBlast takes seconds to compile its kernels, which small products never earn back.
constexpr int64_t kFewestProducts = 1 << 19, kShortestSide = 16;
constexpr int kRowMajor = 101, kAsItIs = 111, kTransposed = 112;

struct Matrices {
  int transposition;
  size_t leading;
};

// None unless the rows or the columns are dense. CLBlast counts in 32 bits.
std::optional<Matrices> as_matrices(const Operand& x) {
  int64_t last = x.offset;
  for (int dim = 0; dim < 3; ++dim) last += (x.sizes[dim] - int64_t{1}) * x.strides[dim];
  if (last > INT32_MAX / 2) return std::nullopt;
  if (x.strides[2] == 1 && x.strides[1] >= x.sizes[2])
    return Matrices{kAsItIs, size_t(x.strides[1])};
  if (x.strides[1] == 1 && x.strides[2] >= x.sizes[1])
    return Matrices{kTransposed, size_t(x.strides[2])};
  return std::nullopt;
}

template <class T>
bool multiply_with(const char* name, const Call& call) {
  using Gemm = Code(int, int, int, size_t, size_t, size_t, T, Memory, size_t, size_t, Memory,
                    size_t, size_t, T, Memory, size_t, size_t, Queue*, RawEvent*);
  const Operand &a = call.operands[0], &b = call.operands[1], &addend = call.operands[2],
                &c = call.operands[3];
  const auto first = as_matrices(a), second = as_matrices(b), result = as_matrices(c);
  const int64_t rows = c.sizes[1], columns = c.sizes[2], depth = a.sizes[2];
  if (!first || !second || !result || result->transposition != kAsItIs ||
      rows * columns * depth < kFewestProducts ||
      std::min({rows, columns, depth}) < kShortestSide) {
    return false;
  }
  static void* const library = dlopen("libclblast.so.1", RTLD_NOW | RTLD_LOCAL);
  static const auto gemm = reinterpret_cast<Gemm*>(library ? dlsym(library, name) : nullptr);
  if (gemm == nullptr) return false;

  if (addend) call.run_kernel(MYDEV_COPY, sizeof(T) == 8 ? MYDEV_INT64 : MYDEV_INT32, {addend, c});
  // One matrix at a time: in CLBlast 1.5, the batched routine is wrong for large ones at an offset.
  for (int64_t i = 0; i < c.sizes[0]; ++i) {
    const auto start = [i](const Operand& x) { return x.narrowed(0, i, 1).offset; };
    call.stream->submit(name, {a.buffer, b.buffer, c.buffer}, [&](Queue queue, RawEvent* event) {
      return gemm(kRowMajor, first->transposition, second->transposition, rows, columns, depth,
                  call.scalars[0].real, a.buffer->memory, start(a), first->leading,
                  b.buffer->memory, start(b), second->leading, addend ? call.scalars[1].real : 0,
                  c.buffer->memory, start(c), result->leading, &queue, event);
    });
  }
  return true;
}

}  // namespace

bool multiply_in_clblast(const Call& call) {
  return call.dtype == MYDEV_FLOAT64 ? multiply_with<double>("CLBlastDgemm", call)
                                     : multiply_with<float>("CLBlastSgemm", call);
}

}  // namespace opencl
