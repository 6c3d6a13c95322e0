// Blocked for the caches, after Goto and van de Geijn (2008): a few rows of a stay in the first
// cache while a block of b passes by from the second or third.

#include "drivers/host/kernels/product.h"

#include <array>
#include <numeric>

#include "drivers/host/kernels/thin_product.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

constexpr int kBlockRows = 48, kBlockColumns = Lines::kMost;
// The sums of this many rows are kept between blocks of the depth.
constexpr int kKeptRows = 16 * kBlockRows, kSumStride = kBlockColumns + 16;
constexpr int kPanelStride = kBlockDepth * kTileColumns + 16;

template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Packed& p, const float* left, const float* right,
                                     float* to) {
  const int64_t stride = p.sums.row_stride, step = p.right.row_stride;
  unrolled<kRows>([&](int i) HOST_INLINE {
    __builtin_prefetch(to + i * stride, 1);
    __builtin_prefetch(to + i * stride + kVectors * kWidth - 1, 1);
  });
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (const float* end = left + p.depth; left != end; ++left, right += step) {
    __builtin_prefetch(right + 16 * kTileColumns);
    Floats row[kVectors];
    unrolled<kVectors>([&](int j) HOST_INLINE { row[j] = load_vector<float>(right + j * kWidth); });
    unrolled<kRows>([&](int i) HOST_INLINE {
      unrolled<kVectors>([&](int j) HOST_INLINE { sums[i][j] += left[i * kLeftStride] * row[j]; });
    });
  }
  const float alpha = p.alpha, beta = p.beta;
  unrolled<kRows>([&](int i) HOST_INLINE {
    unrolled<kVectors>([&](int j) HOST_INLINE {
      float* const place = to + i * stride + j * kWidth;
      const Floats scaled = alpha * sums[i][j];
      store_vector<float>(place, beta == 0 ? scaled : scaled + beta * load_vector<float>(place));
    });
  });
}

// For 1 to kTileRows rows, of 1 and 2 vectors.
constexpr auto kTiles = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_tile<kIndex / 2 + 1, kIndex % 2 + 1>...};
}(std::make_integer_sequence<int, 2 * kTileRows>());

struct alignas(64) Workspace {
  float left[kBlockRows * kLeftStride];
  float right[kBlockColumns / kTileColumns * kPanelStride];
  float sums[kKeptRows * kSumStride];
  Lines a_rows, a_depth, b_depth, b_columns, output_rows, output_columns, addend_rows,
      addend_columns;
};

// One block of rows, for the block of b that the workspace holds.
void multiply_rows(const Product& p, Workspace& w, Span rows, Span depth, Block sums) {
  const bool is_first = depth.first == 0, is_last = depth.end() == p.a.columns.size;
  // Where the output can hold the sums, its stores wait behind the arithmetic.
  const bool is_direct = p.output.dtype == MYDEV_FLOAT32 && p.output.rows.is_plain() &&
                         w.output_columns.plain_vectors == w.output_columns.vectors();
  if (is_direct) {
    const int64_t stride = p.output.rows.dims[0].stride;
    sums = {reinterpret_cast<float*>(p.output.data) + p.output.origin + rows.first * stride +
                w.output_columns.offsets[0],
            stride};
  }
  if (is_first && p.addend) {
    w.addend_rows.list(p.addend.rows, rows);
    read_block(p.addend, w.addend_rows, w.addend_columns, sums);
  }
  w.a_rows.list(p.a.rows, rows);
  read_block(p.a, w.a_rows, w.a_depth, {w.left, kLeftStride});

  const float beta = !is_first ? 1 : p.addend ? p.beta : 0;
  multiply_packed({w.left,
                   {w.right, kTileColumns, kPanelStride},
                   sums,
                   w.a_rows.count,
                   w.a_depth.count,
                   w.b_columns.count,
                   p.alpha,
                   beta});
  if (!is_last || is_direct) return;
  w.output_rows.list(p.output.rows, rows);
  write_block(sums, p.output, w.output_rows, w.output_columns);
}

void multiply_part(const Product& p, Span all_rows, Span all_columns) {
  if (is_thin(p)) return multiply_thin(p, all_columns);
  thread_local const std::unique_ptr<Workspace> kept(new Workspace);
  Workspace& w = *kept;

  const Span all_depth{0, p.a.columns.size};
  const int64_t depth_step = all_depth.even_step(kBlockDepth, 16);
  const int64_t column_step = all_columns.even_step(kBlockColumns, kTileColumns);
  const bool keeps_sums = depth_step < all_depth.count;
  const int64_t row_step = keeps_sums ? all_rows.even_step(kKeptRows, kBlockRows) : all_rows.count;
  for (int64_t j = all_columns.first; j < all_columns.end(); j += column_step) {
    const Span columns = all_columns.from(j, column_step);
    w.b_columns.list(p.b.columns, columns);
    w.output_columns.list(p.output.columns, columns);
    if (p.addend) w.addend_columns.list(p.addend.columns, columns);
    for (int64_t top = all_rows.first; top < all_rows.end(); top += row_step) {
      const Span rows = all_rows.from(top, row_step);
      for (int64_t k = 0; k < all_depth.count; k += depth_step) {
        const Span depth = all_depth.from(k, depth_step);
        w.a_depth.list(p.a.columns, depth);
        w.b_depth.list(p.b.rows, depth);
        read_block(p.b, w.b_depth, w.b_columns, {w.right, kTileColumns, kPanelStride});
        for (int64_t i = top; i < rows.end(); i += kBlockRows) {
          const Block sums{w.sums + (keeps_sums ? i - top : 0) * kSumStride, kSumStride};
          multiply_rows(p, w, rows.from(i, kBlockRows), depth, sums);
        }
      }
    }
  }
}

// The transposed product is the same sums. It is better where it fills more lanes, or stores them
// in runs.
bool is_better_transposed(const Product& p) {
  const int64_t rows = p.output.rows.size, columns = p.output.columns.size;
  if (std::min(rows, columns) < kWidth) return columns < rows;
  return !p.output.runs_along_rows();
}

// How many pieces to cut the rows into, so that `pieces` threads are done soonest.
int64_t best_row_cuts(int64_t rows, int64_t columns, int64_t pieces) {
  constexpr int64_t kCopyCost = 12;  // Of one element, in multiplications.
  int64_t best = 1, least = std::numeric_limits<int64_t>::max();
  for (int64_t cuts = 1; cuts <= pieces; ++cuts) {
    const int64_t height = ceil_div(ceil_div(rows, kTileRows), cuts) * kTileRows;
    const int64_t width = ceil_div(ceil_div(columns, kTileColumns), pieces / cuts) * kTileColumns;
    const int64_t copied = width + height * ceil_div(width, kBlockColumns);
    const int64_t cost = height * width + kCopyCost * copied;
    if (cost < least) least = cost, best = cuts;
  }
  return best;
}

}  // namespace

void multiply_packed(const Packed& p) {
  for (int row = 0, rows; row < p.rows; row += rows) {
    // A tile of few rows would wait for its own sums, so the last two share theirs evenly.
    const int rest = p.rows - row;
    rows = rest <= kTileRows ? rest : std::min(kTileRows, (rest + 1) / 2);
    for (int column = 0; column < p.columns; column += kTileColumns) {
      const int vector = column / kWidth;
      kTiles[2 * rows - 2 + (p.columns - column > kWidth)](
          p, p.left + row * kLeftStride, p.right.at(0, vector), p.sums.at(row, vector));
    }
  }
}

void multiply(const Product& product) {
  const Product p = is_better_transposed(product) ? product.transposed() : product;
  multiply_part(p, {0, p.output.rows.size}, {0, p.output.columns.size});
}

void multiply_all(int64_t count, const std::function<Product(int64_t)>& product) {
  const Product given = product(0);
  const bool transposes = is_better_transposed(given);
  const Product first = transposes ? given.transposed() : given;
  const Span rows{0, first.output.rows.size}, columns{0, first.output.columns.size};

  // Reading a value of b takes as long as a few multiplications, and writing a result too.
  constexpr double kWorthAThread = 1 << 17;
  const double work = 1. * count * (rows.count + 4) * columns.count * (first.a.columns.size + 4);
  const int64_t threads = std::clamp<double>(work / kWorthAThread, 1, runtime->thread_count());
  // Whole products go to threads where they come out nearly even.
  const int64_t pieces = count >= 8 * threads ? 1 : threads / std::gcd(count, threads);
  const int64_t row_cuts = is_thin(first) ? 1 : best_row_cuts(rows.count, columns.count, pieces);
  const int64_t column_cuts = pieces / row_cuts, cuts = row_cuts * column_cuts;

  parallel_for(count * cuts, ceil_div(count * cuts, threads), [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t index = piece / cuts;
      const Span height = rows.share(piece % cuts / column_cuts, row_cuts, kTileRows);
      const Span width = columns.share(piece % column_cuts, column_cuts, kTileColumns);
      if (height.count == 0 || width.count == 0) continue;
      multiply_part(index == 0   ? first
                    : transposes ? product(index).transposed()
                                 : product(index),
                    height, width);
    }
  });
}

}  // namespace host::MYDEV_ISA
