// Walks strided operands as rows of columns, a vector at a time.
//
// A tile is what one sweep of vectors covers. Where rows are long, and contiguous or too few to
// fill a vector, a tile is one row, and the lanes hold neighbouring columns. Otherwise a tile is
// one row a lane, and each step takes the next column. A kernel that is written against Tiling and
// Strip serves both.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <vector>

#include "drivers/host/kernels/exp_log.h"
#include "drivers/host/kernels/matrix.h"

namespace host::MYDEV_ISA {

template <class A>
class Tiling {
 public:
  struct Tile {
    int64_t outer;  // The index over all row dimensions but the last,
    int64_t inner;  // and the first row's index in the last.
    int rows;
  };

  // `shape` has the columns in dimension 1. The first matrix decides the kind of tile, and all get
  // their row dimensions merged where every one of them allows it.
  Tiling(const Dims& shape, std::initializer_list<Matrix*> matrices)
      : columns_(shape[1]), sizes_(shape) {
    sizes_.erase(1);
    for (Matrix* matrix : matrices) matrix->row_strides.extend_to(sizes_.size());
    for (size_t dim = sizes_.size() - 1; dim > 0; --dim) merge_with_previous(dim, matrices);

    const Matrix& first = **matrices.begin();
    const int64_t item = item_size(first.dtype), rows = sizes_.back();
    const bool contiguous = first.column_stride == item;
    // Starting on a short row costs more than gathering its values.
    const bool is_short = columns_ < (contiguous && item >= 4 ? 64 : 128);
    across_rows_ = is_short ? rows > 1 : !contiguous && rows >= kLanes<A>;
    tiles_per_outer_ = (sizes_.back() + rows_per_tile() - 1) / rows_per_tile();
    tiles_ = tiles_per_outer_;
    for (size_t dim = 0; dim + 1 < sizes_.size(); ++dim) tiles_ *= sizes_[dim];
  }

  int64_t columns() const { return columns_; }
  int64_t tiles() const { return tiles_; }
  int64_t steps() const { return across_rows_ ? columns_ : (columns_ + kLanes<A> - 1) / kLanes<A>; }
  // How many tiles are worth a thread's while.
  int64_t grain() const {
    return std::max<int64_t>(1,
                             (across_rows_ ? 16384 : 32768) / (rows_per_tile() * (columns_ + 16)));
  }

  [[gnu::always_inline]] Tile tile(int64_t index) const {
    const int64_t inner = index % tiles_per_outer_ * rows_per_tile();
    const auto rows = static_cast<int>(std::min<int64_t>(rows_per_tile(), sizes_.back() - inner));
    return {index / tiles_per_outer_, inner, rows};
  }

  // The row's position among all rows, in row-major order.
  int64_t row_number(const Tile& tile, int row) const {
    return tile.outer * sizes_.back() + tile.inner + row;
  }

  [[gnu::always_inline]] Strip<A> strip(const Matrix& matrix, const Tile& tile) const {
    if (!matrix) return {};
    const int64_t row = matrix.row_strides.back(), column = matrix.column_stride;
    char* data = matrix.data + tile.inner * row;
    int64_t outer = tile.outer;
    for (size_t dim = sizes_.size() - 1; dim-- > 1; outer /= sizes_[dim]) {
      data += outer % sizes_[dim] * matrix.row_strides[dim];
    }
    data += outer * matrix.row_strides[0];
    if (across_rows_) return {data, matrix.dtype, row, column, row, column};
    return {data, matrix.dtype, row, column, column, column * kLanes<A>};
  }

  // Calls body(step, count) for steps [begin, end), where `count` lanes are in use.
  template <class Body>
  [[gnu::always_inline]] void sweep(const Tile& tile, int64_t begin, int64_t end, Body body) const {
    const int rest = across_rows_ ? tile.rows : columns_ % kLanes<A>;
    const int64_t whole = std::min(whole_steps(tile), end);
    int64_t step = begin;
    for (; step < whole; ++step) body(step, kLanes<A>);
    for (; step < end; ++step) body(step, rest);
  }

  template <class Body>
  [[gnu::always_inline]] void sweep(const Tile& tile, Body body) const {
    sweep(tile, 0, steps(), body);
  }

  // As sweep(), calling use(step, count, e^exponent(step, count)) for an exponent of at most 0.
  template <class Exponent, class Use>
  [[gnu::always_inline]] void sweep_exp(const Tile& tile, int64_t begin, int64_t end,
                                        Exponent exponent, Use use) const {
    constexpr int kTogether = 4;
    for (const int64_t last = std::min(whole_steps(tile), end) - kTogether; begin <= last;
         begin += kTogether) {
      Vec<A> x[kTogether];
      unrolled<kTogether>([&](int i) HOST_INLINE { x[i] = exponent(begin + i, kLanes<A>); });
      exp_nonpositive<A>(x);
      unrolled<kTogether>([&](int i) HOST_INLINE { use(begin + i, kLanes<A>, x[i]); });
    }
    sweep(tile, begin, end, [&](int64_t step, int count) HOST_INLINE {
      Vec<A> x[] = {first_lanes<A>(exponent(step, count), count, 0)};
      exp_nonpositive<A>(x);
      use(step, count, x[0]);
    });
  }

  // Several sums over each row, in its lane. add_steps(begin, end, sums) adds those steps' terms.
  // Summing in blocks keeps the rounding error of a long row small.
  template <int kCount, class AddSteps>
  [[gnu::always_inline]] std::array<Vec<A>, kCount> sums(AddSteps add_steps) const {
    constexpr int64_t kBlock = 128;
    std::array<Vec<A>, kCount> totals{};
    for (int64_t begin = 0; begin < steps(); begin += kBlock) {
      std::array<Vec<A>, kCount> block{};
      add_steps(begin, std::min(begin + kBlock, steps()), block);
      unrolled<kCount>([&](int i) HOST_INLINE { totals[i] += block[i]; });
    }
    if (across_rows_) return totals;
    unrolled<kCount>([&](int i) HOST_INLINE { totals[i] = splat(total(totals[i])); });
    return totals;
  }

  // Lane i of the result is the sum of term(step, count) over row i.
  template <class Term>
  [[gnu::always_inline]] Vec<A> sum(const Tile& tile, Term term) const {
    return sums<1>([&](int64_t begin, int64_t end, auto& block) HOST_INLINE {
      block[0] = reduce(tile, begin, end, 0, term, [](Vec<A> a, Vec<A> b) { return a + b; });
    })[0];
  }

  // Lane i of the result is the largest value of row i, unless the row holds a NaN.
  template <class T>
  [[gnu::always_inline]] Vec<A> max(const Tile& tile, const Strip<A>& strip) const {
    const auto value = [&](int64_t step, int count)
                           HOST_INLINE { return strip.template load<T>(step, count); };
    const Vec<A> most = reduce(tile, 0, steps(), -std::numeric_limits<A>::infinity(), value,
                               [](Vec<A> a, Vec<A> b) { return maximum(a, b); });
    if (across_rows_) return most;
    return splat(fold<A>(most, [](auto a, auto b) { return maximum(a, b); }));
  }

  // Gives each lane value(row), a T, of the row that it works on.
  template <class T = A, class Value>
  [[gnu::always_inline]] Vec<A> by_row(const Tile& tile, Value value) const {
    if (across_rows_) {
      return gather<A, T>([&](int i) HOST_INLINE { return value(i < tile.rows ? i : 0); });
    }
    const T only = value(0);
    return splat(load_scalar<A>(&only));
  }

  // One column of a strip, with each lane the value of its row.
  [[gnu::always_inline]] Vec<A> load_column(const Tile& tile, const Strip<A>& strip,
                                            int column) const {
    if (across_rows_) return strip.template load<A>(column, tile.rows);
    return splat(*strip.template at<A>(0, column));
  }

  [[gnu::always_inline]] void store_column(const Tile& tile, const Strip<A>& strip, int column,
                                           Vec<A> v) const {
    if (across_rows_) return strip.template store<A>(column, tile.rows, v);
    *strip.template at<A>(0, column) = v[0];
  }

  // Adds up `partial`, one vector a step, into the value of one column.
  A column_total(const Vec<A>* partial, int64_t column) const {
    if (!across_rows_) return partial[column / kLanes<A>][column % kLanes<A>];
    return total(partial[column]);
  }

 private:
  int rows_per_tile() const { return across_rows_ ? kLanes<A> : 1; }

  // How many steps, from the first, use all lanes.
  int64_t whole_steps(const Tile& tile) const {
    return across_rows_ ? (tile.rows == kLanes<A> ? columns_ : 0) : columns_ / kLanes<A>;
  }

  // Terms are combined in fours first, so that each does not wait for the one before.
  template <class Term, class Combine>
  [[gnu::always_inline]] Vec<A> reduce(const Tile& tile, int64_t begin, int64_t end, A neutral,
                                       Term term, Combine combine) const {
    Vec<A> result = splat(neutral);
    for (const int64_t last = std::min(whole_steps(tile), end) - 4; begin <= last; begin += 4) {
      Vec<A> terms[4];
      unrolled<4>([&](int i) HOST_INLINE { terms[i] = term(begin + i, kLanes<A>); });
      result = combine(combine(combine(terms[0], terms[1]), combine(terms[2], terms[3])), result);
    }
    sweep(tile, begin, end, [&](int64_t step, int count) HOST_INLINE {
      result = combine(first_lanes<A>(term(step, count), count, neutral), result);
    });
    return result;
  }

  void merge_with_previous(size_t dim, std::initializer_list<Matrix*> matrices) {
    const auto adjoins = [&](const Matrix* matrix) {
      return matrix->row_strides[dim - 1] == matrix->row_strides[dim] * sizes_[dim];
    };
    const bool trivial = sizes_[dim] == 1 || sizes_[dim - 1] == 1;
    if (!trivial && !std::all_of(matrices.begin(), matrices.end(), adjoins)) return;
    const size_t dropped = sizes_[dim] == 1 ? dim : dim - 1;
    for (Matrix* matrix : matrices) matrix->row_strides.erase(dropped);
    sizes_[dim - 1] *= sizes_[dim];
    sizes_.erase(dim);
  }

  int64_t columns_;
  Dims sizes_;
  bool across_rows_;
  int64_t tiles_per_outer_;
  int64_t tiles_;
};

}  // namespace host::MYDEV_ISA
