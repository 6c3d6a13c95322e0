// A strided operand as rows of columns, and the part of it that one tile of tiling.h covers.
#pragma once

#include "drivers/host/kernels/dtypes.h"

namespace host::MYDEV_ISA {

// An operand whose rows are indexed by several dimensions. Strides are in bytes.
struct Matrix {
  char* data;
  MydevDtype dtype;
  Dims row_strides;
  int64_t column_stride;

  // Dimension 1 holds the columns.
  static Matrix of(const Operand& operand) {
    Matrix matrix = per_row(operand);
    if (matrix) {
      matrix.column_stride = matrix.row_strides[1];
      matrix.row_strides.erase(1);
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
#ifdef __AVX512F__
    // The end of a row is common enough to spare it a gather of 16 lanes.
    if constexpr (std::is_same_v<T, float> && std::is_same_v<A, float>) {
      if (lane_stride == sizeof(T)) return _mm512_maskz_loadu_ps((1 << count) - 1, first);
    }
#endif
    return gather<A, T>([&](int i) HOST_INLINE {
      return *reinterpret_cast<const T*>(first + (i < count ? i : 0) * lane_stride);
    });
  }

  template <class T>
  [[gnu::always_inline]] void store(int64_t step, int count, Vec<A> v) const {
    char* first = data + step * step_stride;
    if (lane_stride == sizeof(T) && count == kLanes<A>) [[likely]] {
      return store_vector<A>(reinterpret_cast<T*>(first), v);
    }
#ifdef __AVX512F__
    if constexpr (std::is_same_v<T, float> && std::is_same_v<A, float>) {
      if (lane_stride == sizeof(T)) return _mm512_mask_storeu_ps(first, (1 << count) - 1, v);
    }
#endif
    T values[kLanes<A>];
    store_vector<A>(values, v);
    unrolled<kLanes<A>>([&](int i) HOST_INLINE {
      if (i < count) *reinterpret_cast<T*>(first + i * lane_stride) = values[i];
    });
  }

  // Asks for one step's share of the next tile. Where rows adjoin, that is one run of memory.
  template <class T>
  [[gnu::always_inline]] void prefetch(int64_t step, int rows) const {
    constexpr int64_t kTwoLines = 128;  // A nearer tile is in cache already.
    const int64_t stride = std::max<int64_t>(step_stride, kLanes<A> * sizeof(T));
    __builtin_prefetch(data + std::max<int64_t>(rows * row_stride, kTwoLines) + step * stride, 0,
                       2);
  }

  [[gnu::always_inline]] Vec<A> load_any(int64_t step, int count) const {
    if (dtype == (sizeof(A) == 4 ? MYDEV_FLOAT32 : MYDEV_FLOAT64)) return load<A>(step, count);
    return load_other(*this, step, count);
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
  [[gnu::noinline]] static Vec<A> load_other(Strip strip, int64_t step, int count) {
    return with_type(strip.dtype, [&](auto tag) { return strip.load<decltype(tag)>(step, count); });
  }
};

}  // namespace host::MYDEV_ISA
