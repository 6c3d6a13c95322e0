// Note [Every product is one product]
// A View is a matrix whose element (i, j) lies at rows.offset(i) + columns.offset(j), where each
// axis may run through several dimensions of a tensor. A strided matrix is one, and so are the
// windows of a convolution. Kernels copy blocks of a View into float32 and compute on those, so
// one product serves every layout and dtype, and half precision costs what float32 costs.
#pragma once

#include <algorithm>

#include "drivers/host/kernels/dtypes.h"

namespace host::MYDEV_ISA {

using Floats = Vec<float>;
constexpr int kWidth = kLanes<float>;

constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// Indices from `first` on.
struct Span {
  int64_t first, count;

  int64_t end() const { return first + count; }
  // At most `most` of them, from `index` on.
  Span from(int64_t index, int64_t most) const { return {index, std::min(most, end() - index)}; }
  // The longest step, in whole units and not over `most`, that cuts it into even pieces.
  int64_t even_step(int64_t most, int64_t unit) const {
    return ceil_div(ceil_div(count, ceil_div(count, most)), unit) * unit;
  }
  // One of `shares` pieces that start on whole units. It may be empty.
  Span share(int64_t index, int64_t shares, int64_t unit) const {
    const auto edge = [&](int64_t i) {
      return std::min(ceil_div(count, unit) * i / shares * unit, count);
    };
    return {first + edge(index), edge(index + 1) - edge(index)};
  }
};

// An element whose row and column have a flag in common is padding: it reads as 0.
constexpr int kFlagBits = 31;

struct Axis {
  struct Dim {
    int64_t size, stride;
    const uint32_t* flags = nullptr;  // One word for each index.
  };

  Axis() = default;
  Axis(int64_t size, int64_t stride) { add({size, stride}); }

  // Dimensions of the operand from `first` on, as the innermost.
  Axis& add_all(const Operand& operand, size_t first) {
    for (; first < operand.sizes.size(); ++first)
      add({operand.sizes[first], operand.strides[first]});
    return *this;
  }

  // As the innermost.
  Axis& add(Dim dim) {
    size *= dim.size;
    if (dim.flags == nullptr && count != 0) {
      Dim& last = dims[count - 1];
      const bool adjoins = last.size == 1 || last.stride == dim.size * dim.stride;
      if (dim.size == 1) return *this;
      if (last.flags == nullptr && adjoins) return last = {last.size * dim.size, dim.stride}, *this;
    }
    dims[count++] = dim;
    return *this;
  }

  // How many neighbouring indices are neighbours in memory too.
  int64_t run() const {
    int64_t length = 1;
    for (int i = count; i-- > 0 && (dims[i].stride == length || dims[i].size == 1);) {
      length *= dims[i].size;
    }
    return length;
  }

  bool is_plain() const { return count == 1 && dims[0].flags == nullptr; }

  Dim dims[4];
  int count = 0;
  int64_t size = 1;
};

struct View {
  View() = default;
  // Element (0, 0) is `origin` elements into the operand.
  View(const Operand& operand, int64_t origin, const Axis& rows, const Axis& columns);

  explicit operator bool() const { return data != nullptr; }

  View moved(int64_t elements) const {
    View other = *this;
    other.origin += elements;
    return other;
  }

  View transposed() const {
    View other = *this;
    std::swap(other.rows, other.columns);
    return other;
  }

  // Whether a vector is better loaded from one row than from one column.
  bool runs_along_rows() const { return columns.run() >= std::min<int64_t>(kWidth, rows.run()); }

  char* data = nullptr;
  MydevDtype dtype = MYDEV_ABSENT;
  int64_t origin = 0;
  int64_t extent = 0;  // A vector may load any of this many elements from `data` on.
  Axis rows, columns;
};

// Some indices of an axis, listed.
struct Lines {
  static constexpr int kMost = 512;
  Lines() = default;
  Lines(const Axis& axis, Span span) { list(axis, span); }
  void list(const Axis& axis, Span span);

  int vectors() const { return (count + kWidth - 1) / kWidth; }

  int count;
  int plain_vectors;  // So many, from the first, are one run in memory, and have no flags.
  // Past `count` they repeat the last index, as far as a prefetch looks.
  int64_t offsets[kMost + 2 * kWidth];
  uint32_t flags[kMost + kWidth];
  // For each vector, the lanes of its first run in memory, or one of these.
  static constexpr int kManyRuns = 0, kEveryOther = kWidth + 1;
  uint8_t splits[kMost / kWidth];
};

// Floats in memory that a kernel owns. A row is whole vectors, which stand in pairs.
struct Block {
  float* data;
  int64_t row_stride, pair_stride = 2 * kWidth;

  float* at(int row, int vector) const {
    return data + row * row_stride + (vector >> 1) * pair_stride + (vector & 1) * kWidth;
  }
};

// The last vector of each row is filled up with values that mean nothing.
void read_block(const View& from, const Lines& rows, const Lines& columns, Block to);
// The pairs of `from` follow each other.
void write_block(Block from, const View& to, const Lines& rows, const Lines& columns);

}  // namespace host::MYDEV_ISA
