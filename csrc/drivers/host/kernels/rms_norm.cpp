// For one row x of D values, with scale = 1 / sqrt(mean(x^2) + eps) and h = grad_output * weight:
//
//   output = x * scale * weight,      grad_input = scale * (h - x * scale^2 * mean(h * x)),
//
// and grad_weight is the sum over rows of grad_output * x * scale.

#include <cmath>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/tiling.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

// The operands that forward and backward share.
template <class A>
struct Problem {
  explicit Problem(const std::vector<Operand>& operands)
      : input(Matrix::of(operands[0])),
        weight(Matrix::per_column(operands[1])),
        output(Matrix::of(operands[2])),
        scale(Matrix::per_row(operands[3])),
        grad_input(Matrix::of(operands.size() > 4 ? operands[4] : Operand{})),
        grad_weight(Matrix::per_column(operands.size() > 5 ? operands[5] : Operand{})),
        tiling(operands[0].sizes, {&input, &weight, &output, &scale, &grad_input, &grad_weight}) {}

  Matrix input, weight, output, scale;  // In backward, `output` is its gradient.
  Matrix grad_input, grad_weight;
  Tiling<A> tiling;
};

template <class T, class A>
void forward_tile(const Problem<A>& p, const typename Tiling<A>::Tile tile, A eps) {
  const Tiling<A>& tiling = p.tiling;
  const Strip<A> x = tiling.strip(p.input, tile), weight = tiling.strip(p.weight, tile);
  const Strip<A> y = tiling.strip(p.output, tile), scales = tiling.strip(p.scale, tile);

  const Vec<A> squares = tiling.sum(tile, [=](int64_t step, int count) {
    const Vec<A> v = x.template load<T>(step, count);
    return v * v;
  });
  const Vec<A> scale = tiling.by_row(tile, [&](int row) {
    return *scales.template at<A>(row) = 1 / std::sqrt(squares[row] / tiling.columns() + eps);
  });
  tiling.sweep(tile, [=](int64_t step, int count) {
    const Vec<A> v = x.template load<T>(step, count) * scale;
    y.template store<T>(step, count, weight ? v * weight.template load<T>(step, count) : v);
  });
}

template <class T, class A = Accumulator<T>>
void forward(const Arguments& arguments) {
  const Problem<A> p(arguments.operands);
  const auto eps = static_cast<A>(arguments.scalars[0].real);
  parallel_for(p.tiling.tiles(), p.tiling.grain(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) forward_tile<T>(p, p.tiling.tile(i), eps);
  });
}

// Adds the tile's share of grad_weight to `partial`, which holds one vector a step.
template <class T, class A>
void backward_tile(const Problem<A>& p, const typename Tiling<A>::Tile tile, Vec<A>* partial) {
  const Tiling<A>& tiling = p.tiling;
  const Strip<A> x = tiling.strip(p.input, tile), weight = tiling.strip(p.weight, tile);
  const Strip<A> g = tiling.strip(p.output, tile), scales = tiling.strip(p.scale, tile);
  const Vec<A> scale = tiling.by_row(tile, [&](int row) { return *scales.template at<A>(row); });
  const auto normalized = [=](int64_t step, int count) {
    return x.template load<T>(step, count) * scale;
  };

  if (p.grad_weight) {
    tiling.sweep(tile, [=](int64_t step, int count) {
      const Vec<A> share = g.template load<T>(step, count) * normalized(step, count);
      partial[step] += first_lanes<A>(share, count, 0);
    });
  }

  const Strip<A> grad = tiling.strip(p.grad_input, tile);
  if (!grad) return;
  const auto h = [=](int64_t step, int count) {
    const Vec<A> v = g.template load<T>(step, count);
    return weight ? v * weight.template load<T>(step, count) : v;
  };
  const auto product = [=](int64_t step, int count) {
    return h(step, count) * normalized(step, count);
  };
  const Vec<A> mean = tiling.sum(tile, product) / static_cast<A>(tiling.columns());
  tiling.sweep(tile, [=](int64_t step, int count) {
    grad.template store<T>(step, count, scale * (h(step, count) - normalized(step, count) * mean));
  });
}

template <class T, class A = Accumulator<T>>
void backward(const Arguments& arguments) {
  const Problem<A> p(arguments.operands);
  const Tiling<A>& tiling = p.tiling;

  // Chunks depend on the shape alone, so that any number of threads gives the same grad_weight.
  constexpr int64_t kMostChunks = 32;
  const int64_t chunk = std::max(tiling.grain(), (tiling.tiles() + kMostChunks - 1) / kMostChunks);
  const int64_t chunks = (tiling.tiles() + chunk - 1) / chunk;
  const int64_t steps = p.grad_weight ? tiling.steps() : 0;
  std::vector<Vec<A>> partials(chunks * steps);
  parallel_for(chunks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * chunk; i < std::min(end * chunk, tiling.tiles()); ++i) {
      backward_tile<T>(p, tiling.tile(i), partials.data() + i / chunk * steps);
    }
  });
  if (!p.grad_weight) return;

  for (int64_t i = 1; i < chunks; ++i) {
    for (int64_t step = 0; step < steps; ++step) partials[step] += partials[i * steps + step];
  }
  const Strip<A> grad_weight = tiling.strip(p.grad_weight, tiling.tile(0));
  for (int64_t column = 0; column < tiling.columns(); ++column) {
    grad_weight.set(0, column, tiling.column_total(partials.data(), column));
  }
}

HOST_FLOAT_KERNEL(MYDEV_RMS_NORM_FORWARD, forward);
HOST_FLOAT_KERNEL(MYDEV_RMS_NORM_BACKWARD, backward);

}  // namespace
}  // namespace host::MYDEV_ISA
