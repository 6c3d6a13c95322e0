// The product of two Views, summed in float32. See Note [Every product is one product].
#pragma once

#include <functional>
#include <memory>

#include "drivers/host/kernels/view.h"

namespace host::MYDEV_ISA {

// output = alpha * a @ b + beta * addend
struct Product {
  View a, b, addend, output;  // There may be no addend, and it may be exactly the output.
  float alpha = 1, beta = 1;

  Product transposed() const {
    return {b.transposed(), a.transposed(), addend.transposed(), output.transposed(), alpha, beta};
  }
};

// On this thread.
void multiply(const Product& product);
// On all threads, for `count` products of one shape. Each element is summed in one order, whatever
// the threads.
void multiply_all(int64_t count, const std::function<Product(int64_t)>& product);

// A tile of the output stays in registers, three quarters of them, while it sums over a block of
// the depth.
constexpr int kTileRows = kVectorBytes == 64 ? 12 : 6, kTileColumns = 2 * kWidth;
constexpr int kBlockDepth = 256;
// A cache line more keeps rows out of each other's sets of the cache.
constexpr int kLeftStride = kBlockDepth + 16;

// sums = alpha * left @ right + beta * sums, where a beta of 0 does not read them. The rows of
// `left` are kLeftStride apart.
struct Packed {
  const float* left;
  Block right, sums;
  int rows, depth, columns;
  float alpha, beta;
};
void multiply_packed(const Packed& product);

// Floats that start on a cache line, with no values yet.
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(new Line[ceil_div(count, 16)]) {}
  operator float*() const { return lines_.get()->values; }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

}  // namespace host::MYDEV_ISA
