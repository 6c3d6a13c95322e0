// Winograd's F(2 x 2, 3 x 3), as Lavin and Gray apply it (2016) and as cuDNN does. A tile of 2 x 2
// outputs has 4 x 4 inputs. With those and the filter each transformed into 16 terms, the tile
// takes 16 multiplications for each pair of channels, where the direct sum takes 36.
//
// Here are the transforms, with a channel in each lane, and the walk over an image's tiles.
#pragma once

#include <array>

#include "drivers/host/kernels/convolution.h"

namespace host::MYDEV_ISA::winograd {

constexpr int kTerms = 16;
constexpr int kTiles = 64, kChannels = 64;  // So many are worked on together.
constexpr int kStride = kChannels + 16;

template <int kCount>
using Line = std::array<Floats, kCount>;

inline Line<4> of_input(Line<4> d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}

inline Line<4> of_filter(Line<3> g) {
  return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
}

inline Line<2> to_output(Line<4> m) {
  return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
}

// The transposes of the last two, for the weight's gradient.
inline Line<4> of_output(Line<2> y) {
  return {y[0], y[0] + y[1], y[0] - y[1], -y[1]};
}

inline Line<3> to_filter(Line<4> u) {
  return {u[0] + (u[1] + u[2]) * 0.5f, (u[1] - u[2]) * 0.5f, u[3] + (u[1] + u[2]) * 0.5f};
}

// Along the rows of a square and then along its columns. Both squares are indexed row by row.
template <auto kTransform, int kIn, int kOut, class Load, class Store>
[[gnu::always_inline]] inline void transform(const Load& load, const Store& store) {
  Line<kOut> rows[kIn];
  unrolled<kIn>([&](int y) HOST_INLINE {
    Line<kIn> row;
    unrolled<kIn>([&](int x) HOST_INLINE { row[x] = load_vector<float>(load(y * kIn + x)); });
    rows[y] = kTransform(row);
  });
  unrolled<kOut>([&](int x) HOST_INLINE {
    Line<kIn> column;
    unrolled<kIn>([&](int y) HOST_INLINE { column[y] = rows[y][x]; });
    const Line<kOut> result = kTransform(column);
    unrolled<kOut>([&](int y) HOST_INLINE { store(y * kOut + x, result[y]); });
  });
}

// A matrix for each term.
struct Terms {
  // A cache line more keeps them out of each other's sets of the cache.
  Terms(int64_t rows, int64_t row_stride)
      : row_stride(row_stride), term_stride(rows * row_stride | 16), data(kTerms * term_stride) {}

  float* at(int term, int64_t row, int64_t column = 0) const {
    return data + term * term_stride + row * row_stride + column;
  }

  int64_t row_stride, term_stride;
  Scratch data;
};

// A box of at most kTiles tiles.
struct Patch {
  Span images, rows, columns;

  int tiles() const { return images.count * rows.count * columns.count; }
};

class Patches {
 public:
  explicit Patches(const Operand& output)
      : all_{{0, output.sizes[0]},
             {0, ceil_div(output.sizes[2], 2)},
             {0, ceil_div(output.sizes[3], 2)}},
        width_(all_.columns.even_step(kTiles / 4, 1)),
        height_(all_.rows.even_step(kTiles / width_, 1)),
        depth_(all_.images.even_step(kTiles / (width_ * height_), 1)),
        across_(ceil_div(all_.columns.count, width_)),
        down_(ceil_div(all_.rows.count, height_)) {}

  int64_t size() const { return ceil_div(all_.images.count, depth_) * down_ * across_; }

  Patch operator[](int64_t i) const {
    return {all_.images.from(i / across_ / down_ * depth_, depth_),
            all_.rows.from(i / across_ % down_ * height_, height_),
            all_.columns.from(i % across_ * width_, width_)};
  }

 private:
  const Patch all_;
  const int64_t width_, height_, depth_, across_, down_;
};

// The values of an image that a patch covers, for some channels. A tile covers a square of kSide,
// which starts at twice the tile's index less the padding.
template <int kSide>
class Slab {
 public:
  Slab(const Operand& image, int64_t top_padding = 0, int64_t left_padding = 0)
      : image_(image), top_(top_padding), left_(left_padding), data_((kPlaces + 1) * kStride) {
    std::fill_n(outside(), kStride, 0.f);
  }

  void select(const Patch& patch, Span channels) {
    const auto covered = [](Span tiles, int64_t padding, int64_t size) {
      const int64_t first = std::clamp<int64_t>(2 * tiles.first - padding, 0, size);
      return Span{first, std::clamp(2 * (tiles.end() - 1) - padding + kSide, first, size) - first};
    };
    patch_ = patch, channels_ = channels;
    y_ = covered(patch.rows, top_, image_.sizes[2]),
    x_ = covered(patch.columns, left_, image_.sizes[3]);
  }

  void read() const { move(true); }
  void write() const { move(false); }

  // Calls body(tile, places), with the channels of each place of its square. Those outside the
  // image share one place, which holds zeros until it is written.
  template <class Body>
  [[gnu::always_inline]] void for_each_tile(const Body& body) const {
    int tile = 0;
    for (int64_t image = 0; image < patch_.images.count; ++image) {
      for (int64_t row = patch_.rows.first; row < patch_.rows.end(); ++row) {
        for (int64_t column = patch_.columns.first; column < patch_.columns.end(); ++column) {
          float* places[kSide * kSide];
          for (int i = 0; i < kSide * kSide; ++i) {
            const int64_t y = 2 * row - top_ + i / kSide - y_.first;
            const int64_t x = 2 * column - left_ + i % kSide - x_.first;
            const bool is_inside = y >= 0 && y < y_.count && x >= 0 && x < x_.count;
            places[i] =
                is_inside ? data_ + ((image * y_.count + y) * x_.count + x) * kStride : outside();
          }
          body(tile++, places);
        }
      }
    }
  }

 private:
  static constexpr int kPlaces = kTiles * kSide * kSide;

  float* outside() const { return data_ + kPlaces * kStride; }

  void move(bool reads) const {
    const Dims& strides = image_.strides;
    const View view(
        image_, patch_.images.first * strides[0] + y_.first * strides[2] + x_.first * strides[3],
        Axis(patch_.images.count, strides[0])
            .add({y_.count, strides[2]})
            .add({x_.count, strides[3]}),
        {image_.sizes[1], strides[1]});
    const Lines columns(view.columns, channels_);
    for (int64_t first = 0; first < view.rows.size; first += Lines::kMost) {
      const Lines rows(view.rows, Span{0, view.rows.size}.from(first, Lines::kMost));
      const Block block{data_ + first * kStride, kStride};
      reads ? read_block(view, rows, columns, block) : write_block(block, view, rows, columns);
    }
  }

  const Operand& image_;
  const int64_t top_, left_;
  const Scratch data_;
  Patch patch_{};
  Span channels_{}, y_{}, x_{};
};

}  // namespace host::MYDEV_ISA::winograd
