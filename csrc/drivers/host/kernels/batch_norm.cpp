// For the n values x of one channel, with d = x - mean and g their gradients:
//
//   output = d * invstd * weight + bias,
//   grad_input = (g - sum(g) / n - d * invstd^2 * sum(g * d) / n) * invstd * weight.
//
// A few channels are finished before the next, so that the second pass finds them in a cache.

#include <cmath>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/view.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

// A row for each channel, with its values listed in pieces.
struct ByChannel {
  explicit ByChannel(const Operand& x)
      : view(x, 0, {x.sizes[1], x.strides[1]}, Axis(x.sizes[0], x.strides[0]).add_all(x, 2)) {
    const Span all{0, view ? view.columns.size : 0};
    pieces.reserve(ceil_div(all.count, Lines::kMost));
    for (int64_t first = 0; first < all.count; first += Lines::kMost) {
      pieces.emplace_back(view.columns, all.from(first, Lines::kMost));
    }
  }

  View view;
  std::vector<Lines> pieces;
};

// One piece of a few channels, in float32.
struct alignas(64) Piece {
  static constexpr int kStride = Lines::kMost + 16;

  void read(const ByChannel& from, Span channels, size_t piece) {
    rows.list(from.view.rows, channels);
    count = from.pieces[piece].count;
    read_block(from.view, rows, from.pieces[piece], {values[0], kStride});
  }

  void write(const ByChannel& to, Span channels, size_t piece) {
    rows.list(to.view.rows, channels);
    write_block({values[0], kStride}, to.view, rows, to.pieces[piece]);
  }

  Floats at(int row, int column) const { return load_vector<float>(values[row] + column); }

  // Of term(column), which is a vector.
  template <class Term>
  [[gnu::always_inline]] float sum(const Term& term) const {
    Floats sums[4] = {};
    int column = 0;
    for (; column + 4 * kWidth <= count; column += 4 * kWidth) {
      unrolled<4>([&](int i) HOST_INLINE { sums[i] += term(column + i * kWidth); });
    }
    for (; column < count; column += kWidth) {
      sums[0] += first_lanes<float>(term(column), std::min(kWidth, count - column), 0);
    }
    return total(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  template <class Value>
  [[gnu::always_inline]] void assign(int row, const Value& value) {
    for (int column = 0, end = count; column < end; column += kWidth) {
      store_vector<float>(values[row] + column, value(column));
    }
  }

  float values[kWidth][kStride];
  Lines rows;
  int count;
};

template <class Body>
void for_channels(const ByChannel& x, const Body& body) {
  const Span all{0, x.view.rows.size};
  // Channels that are neighbours in memory are read a vector at a time.
  const int64_t together = x.view.runs_along_rows()
                               ? std::clamp<int64_t>(65536 / x.view.columns.size, 1, kWidth)
                               : kWidth;
  const int64_t grain = ceil_div(16384, together * (x.view.columns.size + 64));
  parallel_for(ceil_div(all.count, together), grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(all.from(i * together, together));
  });
}

float* floats_of(const Operand& operand) {
  return reinterpret_cast<float*>(operand.data);
}

// Pieces are merged as Chan, Golub and LeVeque describe (1979), so a large mean costs no accuracy.
struct Moments {
  void add(const Piece& x, int row) {
    const float part = x.sum([&](int j) { return x.at(row, j); }), mean = part / x.count;
    squares += x.sum([&](int j) { return (x.at(row, j) - mean) * (x.at(row, j) - mean); });
    const double gap = count == 0 ? 0 : mean - sum / count;
    squares += gap * gap * count * x.count / (count + x.count);
    sum += part, count += x.count;
  }

  double count = 0, sum = 0, squares = 0;
};

void batch_norm(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const ByChannel input(operands[0]), output(operands[5]);
  const float *weight = floats_of(operands[1]), *bias = floats_of(operands[2]);
  float *mean = floats_of(operands[6]), *invstd = floats_of(operands[7]);
  float *running_mean = floats_of(operands[8]), *running_var = floats_of(operands[9]);
  const double momentum = arguments.scalars[0].real, eps = arguments.scalars[1].real;

  for_channels(input, [&](Span channels) {
    Piece x;
    Moments moments[kWidth];
    for (size_t piece = 0; piece < input.pieces.size(); ++piece) {
      x.read(input, channels, piece);
      for (int row = 0; row < channels.count; ++row) moments[row].add(x, row);
    }
    for (int64_t c = channels.first; c < channels.end(); ++c) {
      const auto [count, sum, squares] = moments[c - channels.first];
      mean[c] = sum / count;
      invstd[c] = squares == 0 && eps == 0 ? 0 : 1 / std::sqrt(squares / count + eps);
      if (running_mean == nullptr) continue;
      running_mean[c] = momentum * mean[c] + (1 - momentum) * running_mean[c];
      running_var[c] = momentum * squares / (count - 1) + (1 - momentum) * running_var[c];
    }
    for (size_t piece = 0; piece < input.pieces.size(); ++piece) {
      if (input.pieces.size() > 1) x.read(input, channels, piece);
      for (int row = 0; row < channels.count; ++row) {
        const int64_t c = channels.first + row;
        const float center = mean[c], scale = invstd[c] * (weight ? weight[c] : 1);
        const float shift = bias ? bias[c] : 0;
        x.assign(row, [&](int j) { return (x.at(row, j) - center) * scale + shift; });
      }
      x.write(output, channels, piece);
    }
  });
}

void batch_norm_backward(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const ByChannel input(operands[0]), grad(operands[2]), grad_input(operands[5]);
  const float* weight = floats_of(operands[1]);
  const float *mean = floats_of(operands[3]), *invstd = floats_of(operands[4]);
  float *grad_weight = floats_of(operands[6]), *grad_bias = floats_of(operands[7]);
  const double count = input.view.columns.size;

  for_channels(input, [&](Span channels) {
    Piece x, g;
    double sums[kWidth] = {}, dots[kWidth] = {};
    for (size_t piece = 0; piece < input.pieces.size(); ++piece) {
      x.read(input, channels, piece), g.read(grad, channels, piece);
      for (int row = 0; row < channels.count; ++row) {
        const float center = mean[channels.first + row];
        sums[row] += g.sum([&](int j) { return g.at(row, j); });
        dots[row] += g.sum([&](int j) { return g.at(row, j) * (x.at(row, j) - center); });
      }
    }
    for (int64_t c = channels.first; c < channels.end(); ++c) {
      if (grad_weight) grad_weight[c] = dots[c - channels.first] * invstd[c];
      if (grad_bias) grad_bias[c] = sums[c - channels.first];
    }
    for (size_t piece = 0; piece < grad_input.pieces.size(); ++piece) {
      if (input.pieces.size() > 1) x.read(input, channels, piece), g.read(grad, channels, piece);
      for (int row = 0; row < channels.count; ++row) {
        const int64_t c = channels.first + row;
        const float center = mean[c], scale = invstd[c] * (weight ? weight[c] : 1);
        const float shift = sums[row] / count, slope = dots[row] * invstd[c] * invstd[c] / count;
        g.assign(row, [&](int j) {
          return (g.at(row, j) - shift - (x.at(row, j) - center) * slope) * scale;
        });
      }
      g.write(grad_input, channels, piece);
    }
  });
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_BATCH_NORM_FORWARD, batch_norm);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_BATCH_NORM_BACKWARD, batch_norm_backward);

}  // namespace
}  // namespace host::MYDEV_ISA
