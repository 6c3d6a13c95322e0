#include "drivers/host/kernels/thin_product.h"

namespace host::MYDEV_ISA {
namespace {

constexpr int kThinRows = 8, kThinDepth = 4 * Lines::kMost, kThinColumns = Lines::kMost;

struct alignas(64) ThinWorkspace {
  float left[kThinRows][kThinDepth + 16];
  float sums[kThinRows][kThinColumns + 16], addend[kThinRows][kThinColumns + 16];
  Lines rows, across;
};

// sums += left @ b, for one block of b.
template <class T>
struct ThinBlock {
  ThinWorkspace& w;
  const T* b;
  int64_t stride;  // The one that is not 1.
  int rows, depth, columns;

  // Each column of b is a run of memory, as a linear layer's weight has it.
  void add_by_columns() const {
    constexpr int kMost = kVectorBytes == 64 ? 4 : 3;
    for (int column = 0; column < columns; column += 4) {
      int row = 0;
      for (; row + kMost <= rows; row += kMost) add_dots<kMost>(row, column);
      for (; row + 2 <= rows; row += 2) add_dots<2>(row, column);
      if (row < rows) add_dots<1>(row, column);
    }
  }

  template <int kRows>
  void add_dots(int row, int column) const {
    const T* runs[4];
    unrolled<4>([&](int j) { runs[j] = b + std::min(column + j, columns - 1) * stride; });
    Floats dots[kRows][4] = {};
    const auto step = [&](int k, int count) HOST_INLINE {
      unrolled<4>([&](int j) HOST_INLINE {
        __builtin_prefetch(runs[j] + 4 * stride + k);
        const Floats right = load_first(runs[j] + k, count);
        unrolled<kRows>([&](int i) HOST_INLINE {
          dots[i][j] += load_vector<float>(w.left[row + i] + k) * right;
        });
      });
    };
    int k = 0;
    for (; k + kWidth <= depth; k += kWidth) step(k, kWidth);
    if (k < depth) step(k, depth - k);
    unrolled<4 * kRows>([&](int n) HOST_INLINE {
      w.sums[row + n / 4][column + n % 4] += total(dots[n / 4][n % 4]);
    });
  }

  // Each row of b is a run of memory.
  void add_by_rows() const {
    int k = 0;
    for (; k + 8 <= depth; k += 8) add_scaled_rows<8>(k);
    for (; k < depth; ++k) add_scaled_rows<1>(k);
  }

  template <int kCount>
  void add_scaled_rows(int k) const {
    const auto step = [&](int column, int count) HOST_INLINE {
      Floats right[kCount];
      unrolled<kCount>([&](int n) HOST_INLINE {
        __builtin_prefetch(b + (k + n + kCount) * stride + column);
        right[n] = load_first(b + (k + n) * stride + column, count);
      });
      for (int i = 0; i < rows; ++i) {
        Floats sum{};
        unrolled<kCount>([&](int n) HOST_INLINE { sum += w.left[i][k + n] * right[n]; });
        store_vector<float>(w.sums[i] + column, load_vector<float>(w.sums[i] + column) + sum);
      }
    };
    int column = 0;
    for (; column + kWidth <= columns; column += kWidth) step(column, kWidth);
    if (column < columns) step(column, columns - column);
  }
};

void add_thin_block(const Product& p, ThinWorkspace& w, Span depth, Span columns) {
  for (int64_t k = depth.first; k < depth.end(); k += Lines::kMost) {
    w.across.list(p.a.columns, depth.from(k, Lines::kMost));
    read_block(p.a, w.rows, w.across, {w.left[0] + k - depth.first, std::ssize(w.left[0])});
  }
  // The lanes past the depth meet zeros, and an infinity there would give a NaN.
  for (int i = 0; i < w.rows.count; ++i) store_vector<float>(w.left[i] + depth.count, Floats{});
  const int64_t down = p.b.rows.dims[0].stride, across = p.b.columns.dims[0].stride;
  const bool by_columns = p.b.rows.run() > p.b.columns.run();
  with_single_or_half(p.b.dtype, [&]<class T>(T) {
    const T* b = reinterpret_cast<const T*>(p.b.data) + p.b.origin;
    const ThinBlock<T> block{w,
                             b + depth.first * down + columns.first * across,
                             by_columns ? across : down,
                             w.rows.count,
                             int(depth.count),
                             int(columns.count)};
    by_columns ? block.add_by_columns() : block.add_by_rows();
  });
}

}  // namespace

bool is_thin(const Product& p) {
  return p.a.rows.size <= kThinRows && p.b.rows.is_plain() && p.b.columns.is_plain() &&
         std::max(p.b.rows.run(), p.b.columns.run()) > 1;
}

void multiply_thin(const Product& p, Span all_columns) {
  thread_local const std::unique_ptr<ThinWorkspace> kept(new ThinWorkspace);
  ThinWorkspace& w = *kept;
  const Span rows{0, p.a.rows.size}, all_depth{0, p.a.columns.size};
  const int64_t column_step = all_columns.even_step(kThinColumns, kWidth);
  for (int64_t j = all_columns.first; j < all_columns.end(); j += column_step) {
    const Span columns = all_columns.from(j, column_step);
    const int64_t width = ceil_div(columns.count, kWidth) * kWidth;
    for (int i = 0; i < rows.count; ++i) std::fill_n(w.sums[i], width, 0.f);
    w.rows.list(p.a.rows, rows);
    for (int64_t k = 0; k < all_depth.count; k += kThinDepth) {
      add_thin_block(p, w, all_depth.from(k, kThinDepth), columns);
    }

    if (p.addend) {
      w.rows.list(p.addend.rows, rows);
      w.across.list(p.addend.columns, columns);
      read_block(p.addend, w.rows, w.across, {w.addend[0], std::ssize(w.addend[0])});
    }
    for (int i = 0; i < rows.count; ++i) {
      for (int n = 0; n < width; n += kWidth) {
        Floats sum = p.alpha * load_vector<float>(w.sums[i] + n);
        if (p.addend) sum += p.beta * load_vector<float>(w.addend[i] + n);
        store_vector<float>(w.sums[i] + n, sum);
      }
    }
    w.rows.list(p.output.rows, rows);
    w.across.list(p.output.columns, columns);
    write_block({w.sums[0], std::ssize(w.sums[0])}, p.output, w.rows, w.across);
  }
}

}  // namespace host::MYDEV_ISA
