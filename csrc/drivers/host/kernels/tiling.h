// Walks strided operands as rows of columns, a vector at a time.
//
// A tile is what one sweep of vectors covers. Where a row is long and contiguous, a tile is one
// row, and the lanes hold neighbouring columns. Otherwise a tile is one row a lane, and each step
// takes the next column. A kernel that is written against Tiling and Strip serves both.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "drivers/host/kernels/dtypes.h"

namespace host::MYDEV_ISA {

// An operand whose rows are indexed by several dimensions. Strides are in bytes.
struct Matrix {
  char* data;
  MydevDtype dtype;
  std::vector<int64_t> row_strides;
  int64_t column_stride;

  // Dimension 1 holds the columns.
  static Matrix of(const Operand& operand) {
    Matrix matrix = per_row(operand);
    if (matrix) {
      matrix.column_stride = matrix.row_strides[1];
      matrix.row_strides.erase(matrix.row_strides.begin() + 1);
    }
    return matrix;
  }

  // One value a row; a 0-d operand gives every row the same.
  static Matrix per_row(const Operand& operand) {
    Matrix matrix{operand.data, operand.dtype, operand.strides, 0};
    for (int64_t& stride : matrix.row_strides) stride *= item_size(operand.dtype);
    return matrix;
  }

  static Matrix per_column(const Operand& operand) {
    const int64_t stride = operand.data ? operand.strides[0] * item_size(operand.dtype) : 0;
    return {operand.data, operand.dtype, {}, stride};
  }

  static int64_t item_size(MydevDtype dtype) {
    if (dtype == MYDEV_INT64) return 8;
    return with_type(dtype, [](auto value) { return int64_t{sizeof(value)}; });
  }

  explicit operator bool() const { return data != nullptr; }
};

// The part of a Matrix in one tile. The kernel gives T where it knows the dtype and speed counts.
template <class A>
struct Strip {
  char* data;
  MydevDtype dtype;
  int64_t row_stride, column_stride, lane_stride, step_stride;

  explicit operator bool() const { return data != nullptr; }

  // Lanes from `count` on hold no value of the operand.
  template <class T>
  [[gnu::always_inline]] Vec<A> load(int64_t step, int count) const {
    const char* first = data + step * step_stride;
    if (lane_stride == sizeof(T) && count == kLanes<A>) [[likely]] {
      return load_vector<A>(reinterpret_cast<const T*>(first));
    }
    return gather<T>(first, lane_stride, count);
  }

  template <class T>
  [[gnu::always_inline]] void store(int64_t step, int count, Vec<A> v) const {
    char* first = data + step * step_stride;
    if (lane_stride == sizeof(T) && count == kLanes<A>) [[likely]] {
      return store_vector<A>(reinterpret_cast<T*>(first), v);
    }
    T values[kLanes<A>];
    store_vector<A>(values, v);
    for (int i = 0; i < count; ++i) *reinterpret_cast<T*>(first + i * lane_stride) = values[i];
  }

  [[gnu::always_inline]] Vec<A> load_any(int64_t step, int count) const {
    return with_type(dtype, [&](auto tag) __attribute__((always_inline)) {
      return load<decltype(tag)>(step, count);
    });
  }

  void store_any(int64_t step, int count, Vec<A> v) const {
    with_type(dtype, [&](auto tag) { store<decltype(tag)>(step, count, v); });
  }

  template <class T>
  T* at(int row, int64_t column = 0) const {
    return reinterpret_cast<T*>(data + row * row_stride + column * column_stride);
  }

  A get(int row, int64_t column = 0) const {
    return with_type(dtype,
                     [&](auto tag) { return load_scalar<A>(at<decltype(tag)>(row, column)); });
  }

  void set(int row, int64_t column, A value) const {
    with_type(dtype, [&](auto tag) { store_scalar(at<decltype(tag)>(row, column), value); });
  }

 private:
  template <class T>
  static Vec<A> gather(const char* first, int64_t lane_stride, int count) {
    if (lane_stride == 0) return splat(load_scalar<A>(reinterpret_cast<const T*>(first)));
    T values[kLanes<A>] = {};
    for (int i = 0; i < count; ++i)
      values[i] = *reinterpret_cast<const T*>(first + i * lane_stride);
    return load_vector<A>(values);
  }
};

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
  Tiling(const std::vector<int64_t>& shape, std::initializer_list<Matrix*> matrices)
      : columns_(shape[1]), sizes_(shape) {
    sizes_.erase(sizes_.begin() + 1);
    for (Matrix* matrix : matrices) matrix->row_strides.resize(sizes_.size());
    for (size_t dim = sizes_.size() - 1; dim > 0; --dim) merge_with_previous(dim, matrices);

    const Matrix& first = **matrices.begin();
    const bool contiguous = first.column_stride == Matrix::item_size(first.dtype);
    across_rows_ = sizes_.back() > 1 && (!contiguous || columns_ < 2 * kLanes<A>);
    tiles_per_outer_ = (sizes_.back() + rows_per_tile() - 1) / rows_per_tile();
    tiles_ = tiles_per_outer_;
    for (size_t dim = 0; dim + 1 < sizes_.size(); ++dim) tiles_ *= sizes_[dim];
  }

  int64_t columns() const { return columns_; }
  int64_t tiles() const { return tiles_; }
  int64_t steps() const { return across_rows_ ? columns_ : (columns_ + kLanes<A> - 1) / kLanes<A>; }
  // How many tiles are worth a thread's while.
  int64_t grain() const {
    return std::max<int64_t>(1, 32768 / (rows_per_tile() * (columns_ + 16)));
  }

  Tile tile(int64_t index) const {
    const int64_t inner = index % tiles_per_outer_ * rows_per_tile();
    const auto rows = static_cast<int>(std::min<int64_t>(rows_per_tile(), sizes_.back() - inner));
    return {index / tiles_per_outer_, inner, rows};
  }

  // The row's position among all rows, in row-major order.
  int64_t row_number(const Tile& tile, int row) const {
    return tile.outer * sizes_.back() + tile.inner + row;
  }

  Strip<A> strip(const Matrix& matrix, const Tile& tile) const {
    if (!matrix) return {};
    const int64_t row = matrix.row_strides.back(), column = matrix.column_stride;
    char* data = matrix.data + tile.inner * row;
    int64_t outer = tile.outer;
    for (size_t dim = sizes_.size() - 1; dim-- > 0; outer /= sizes_[dim]) {
      data += outer % sizes_[dim] * matrix.row_strides[dim];
    }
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
      unrolled<kTogether>(
          [&](int i) __attribute__((always_inline)) { x[i] = exponent(begin + i, kLanes<A>); });
      exp_nonpositive<A>(x);
      unrolled<kTogether>([&](int i)
                              __attribute__((always_inline)) { use(begin + i, kLanes<A>, x[i]); });
    }
    sweep(tile, begin, end, [&](int64_t step, int count) __attribute__((always_inline)) {
      Vec<A> x[] = {first_lanes<A>(exponent(step, count), count, 0)};
      exp_nonpositive<A>(x);
      use(step, count, x[0]);
    });
  }

  // Lane i of the result is the sum of term(step, count) over row i.
  template <class Term>
  [[gnu::always_inline]] Vec<A> sum(const Tile& tile, Term term) const {
    return sum_in_blocks(
        [&](int64_t begin, int64_t end, Vec<A>& block) __attribute__((always_inline)) {
          sweep(tile, begin, end, [&](int64_t step, int count) __attribute__((always_inline)) {
            block += first_lanes<A>(term(step, count), count, 0);
          });
        });
  }

  template <class Exponent>
  [[gnu::always_inline]] Vec<A> sum_exp(const Tile& tile, Exponent exponent) const {
    return sum_in_blocks([&](int64_t begin, int64_t end,
                             Vec<A>& block) __attribute__((always_inline)) {
      sweep_exp(tile, begin, end, exponent,
                [&](int64_t, int count, Vec<A> power)
                    __attribute__((always_inline)) { block += first_lanes<A>(power, count, 0); });
    });
  }

  // Lane i of the result is the largest value of row i.
  template <class T>
  Vec<A> max(const Tile& tile, const Strip<A> strip) const {
    constexpr A kLowest = -std::numeric_limits<A>::infinity();
    Vec<A> most = splat(kLowest);
    sweep(tile, [&](int64_t step, int count) __attribute__((always_inline)) {
      most = maximum(first_lanes(strip.template load<T>(step, count), count, kLowest), most);
    });
    if (across_rows_) return most;
    return splat(fold<A>(most, [](auto a, auto b) { return maximum(a, b); }));
  }

  // Gives each lane value(row) of the row that it works on.
  template <class Value>
  Vec<A> by_row(const Tile& tile, Value value) const {
    if (!across_rows_) return splat<A>(value(0));
    A values[kLanes<A>] = {};
    for (int row = 0; row < tile.rows; ++row) values[row] = value(row);
    return load_vector<A>(values);
  }

  // Adds up `partial`, one vector a step, into the value of one column.
  A column_total(const Vec<A>* partial, int64_t column) const {
    if (!across_rows_) return partial[column / kLanes<A>][column % kLanes<A>];
    return fold<A>(partial[column], [](auto a, auto b) { return a + b; });
  }

 private:
  int rows_per_tile() const { return across_rows_ ? kLanes<A> : 1; }

  // How many steps, from the first, use all lanes.
  int64_t whole_steps(const Tile& tile) const {
    return across_rows_ ? (tile.rows == kLanes<A> ? columns_ : 0) : columns_ / kLanes<A>;
  }

  // Summing in blocks keeps the rounding error of a long row small.
  template <class AddSteps>
  [[gnu::always_inline]] Vec<A> sum_in_blocks(AddSteps add_steps) const {
    constexpr int64_t kBlock = 128;
    Vec<A> total{};
    for (int64_t begin = 0; begin < steps(); begin += kBlock) {
      Vec<A> block{};
      add_steps(begin, std::min(begin + kBlock, steps()), block);
      total += block;
    }
    return across_rows_ ? total : splat(fold<A>(total, [](auto a, auto b) { return a + b; }));
  }

  void merge_with_previous(size_t dim, std::initializer_list<Matrix*> matrices) {
    const auto adjoins = [&](const Matrix* matrix) {
      return matrix->row_strides[dim - 1] == matrix->row_strides[dim] * sizes_[dim];
    };
    const bool trivial = sizes_[dim] == 1 || sizes_[dim - 1] == 1;
    if (!trivial && !std::all_of(matrices.begin(), matrices.end(), adjoins)) return;
    const size_t dropped = sizes_[dim] == 1 ? dim : dim - 1;
    for (Matrix* matrix : matrices)
      matrix->row_strides.erase(matrix->row_strides.begin() + dropped);
    sizes_[dim - 1] *= sizes_[dim];
    sizes_.erase(sizes_.begin() + dim);
  }

  int64_t columns_;
  std::vector<int64_t> sizes_;
  bool across_rows_;
  int64_t tiles_per_outer_;
  int64_t tiles_;
};

}  // namespace host::MYDEV_ISA
