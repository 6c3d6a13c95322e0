// The sweeps of cross-entropy, forward and backward. cross_entropy_terms.h has the formulas.

#include <string>

#include "drivers/host/failure.h"
#include "drivers/host/kernels/cross_entropy_terms.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

struct Totals {
  double loss = 0;
  double divisor = 0;
  std::string bad_target;
};

template <class A>
[[gnu::always_inline]] inline double total(Vec<A> by_row, int rows) {
  if (rows == 1) return by_row[0];
  using Doubles = typename VectorOf<double, kLanes<A> * sizeof(double)>::type;
  return fold<double>(__builtin_convertvector(first_lanes<A>(by_row, rows, 0), Doubles),
                      [](auto a, auto b) { return a + b; });
}

template <Form kForm, class T, class A>
void forward_tile(const Problem<A>& p, int64_t index, Totals& totals) {
  const Tiling<A>& tiling = p.tiling;
  const auto tile = tiling.tile(index);
  const Strip<A> x = adjoining_if_plain<kForm, T>(tiling.strip(p.logits, tile));
  const Coefficients<A> q(p, tile, kForm);

  // Only the first sweep reads memory; the later ones find the tile in cache.
  const Vec<A> max = tiling.template max<T>(tile, x);
  const auto add_steps = [&](int64_t begin, int64_t end, auto& sums) HOST_INLINE {
    auto& [sum, mass, dot] = sums;
    const auto shifted = [&](int64_t step, int count) HOST_INLINE {
      x.template prefetch<T>(step, tile.rows);
      const Vec<A> v = x.template load<T>(step, count) - max;
      if (!q.has_dense_part) return v;
      if (!q.has_indices) q.target.template prefetch<T>(step, tile.rows);
      const Vec<A> dense = q.dense(step, count);
      mass += first_lanes<A>(dense, count, 0);
      dot += first_lanes<A>(dense * v, count, 0);
      return v;
    };
    tiling.sweep_exp(tile, begin, end, shifted, [&](int64_t, int count, Vec<A> power) HOST_INLINE {
      sum += first_lanes<A>(power, count, 0);
    });
  };
  const auto [sum, dense_mass, dense_dot] = tiling.template sums<3>(add_steps);

  const Vec<A> log_sum = log_from_one<A>(sum);
  Vec<A> mass = dense_mass, loss = mass * log_sum - dense_dot, count = splat<A>(1);
  if (q.has_indices) {
    const Spikes<A> spikes(p, tile, q);
    const Vec<A> logit = spikes.template logits<T>(tiling, tile, x);
    count = spikes.weight;
    mass = spikes.is_ignored ? Vec<A>{} : mass + p.kept * count;
    loss = spikes.is_ignored ? Vec<A>{} : loss + p.kept * count * (log_sum - (logit - max));
    if (spikes.bad_row >= 0 && totals.bad_target.empty()) {
      totals.bad_target = std::to_string(q.class_index(spikes.bad_row)) + " at row " +
                          std::to_string(tiling.row_number(tile, spikes.bad_row));
    }
  }

  const Strip<A> state = tiling.strip(p.state, tile), losses = tiling.strip(p.loss, tile);
  tiling.store_column(tile, state, kMax, max);
  tiling.store_column(tile, state, kLogSum, log_sum);
  tiling.store_column(tile, state, kMass, mass);
  totals.loss += total<A>(loss, tile.rows);
  totals.divisor += total<A>(count, tile.rows);
  if (p.reduction != MYDEV_REDUCE_NONE) return;
  for (int row = 0; row < tile.rows; ++row) losses.set(row, 0, loss[row]);
}

template <class T, class A = Accumulator<T>>
void forward(const Arguments& arguments) {
  const Problem<A> p(arguments);

  // Chunks depend on the shape alone, so that any number of threads gives the same sum.
  const int64_t tiles = p.tiling.tiles(), count = (tiles - 1) / p.tiling.grain() + 1;
  std::vector<Totals> chunks(count);
  with_form<T>(p, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    parallel_for(count, 1, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        for (int64_t i = chunk * tiles / count, last = (chunk + 1) * tiles / count; i < last; ++i) {
          forward_tile<kForm, T>(p, i, chunks[chunk]);
        }
      }
    });
  });
  Totals all;
  for (const Totals& part : chunks) {
    all.loss += part.loss;
    all.divisor += part.divisor;
    if (all.bad_target.empty()) all.bad_target = part.bad_target;
  }

  const double divisor = p.reduction == MYDEV_REDUCE_MEAN ? all.divisor : 1;
  *p.divisor = divisor;
  if (p.reduction != MYDEV_REDUCE_NONE) {
    p.tiling.strip(p.loss, p.tiling.tile(0)).set(0, 0, all.loss / divisor);
  }
  if (!all.bad_target.empty()) {
    throw Failure(MYDEV_ERROR_INDEX,
                  "cross_entropy: target " + all.bad_target + " is out of bounds for " +
                      std::to_string(p.tiling.columns()) + " classes (ignore_index is " +
                      std::to_string(p.ignore_index) + ")");
  }
}

template <Form kForm, class T, class A>
void backward_tile(const Problem<A>& p, int64_t index) {
  const Tiling<A>& tiling = p.tiling;
  const auto tile = tiling.tile(index);
  const Strip<A> x = adjoining_if_plain<kForm, T>(tiling.strip(p.logits, tile));
  const Strip<A> state = tiling.strip(p.state, tile);
  const Strip<A> grad_loss = tiling.strip(p.loss, tile);
  const Coefficients<A> q(p, tile, kForm);

  const Vec<A> max = tiling.load_column(tile, state, kMax);
  const Vec<A> log_sum = tiling.load_column(tile, state, kLogSum);
  Vec<A> g = grad_loss.row_stride == 0
                 ? splat(grad_loss.get(0))
                 : tiling.by_row(tile, [&](int row) { return grad_loss.get(row); });
  g /= *p.divisor;
  const Spikes<A> spikes(p, tile, q);
  g = spikes.is_ignored ? Vec<A>{} : g;
  const Vec<A> g_mass = g * tiling.load_column(tile, state, kMass);
  const auto log_softmax = [&](int64_t step, int count) HOST_INLINE {
    return first_lanes<A>(x.template load<T>(step, count) - max - log_sum, count, 0);
  };

  if (const Strip<A> grad = tiling.strip(p.grad_target, tile); kForm == Form::kAny && grad) {
    tiling.sweep(tile, [=](int64_t step, int count) {
      grad.store_any(step, count, q.weighted(-g * q.kept * log_softmax(step, count), step, count));
    });
  }

  const Strip<A> grad = adjoining_if_plain<kForm, T>(tiling.strip(p.grad_logits, tile));
  if (!grad) return;
  const auto write = [&](auto has_dense_part) HOST_INLINE {
    tiling.sweep_exp(tile, 0, tiling.steps(), log_softmax,
                     [&](int64_t step, int count, Vec<A> softmax) HOST_INLINE {
                       if (tile.rows > 1) {
                         x.template prefetch<T>(step, tile.rows);
                         grad.template prefetch<T>(step, tile.rows);
                         if (!q.has_indices) q.target.template prefetch<T>(step, tile.rows);
                       }
                       Vec<A> v = g_mass * softmax;
                       if (has_dense_part) v -= g * q.dense(step, count);
                       grad.template store<T>(step, count, v);
                     });
  };
  q.has_dense_part ? write(std::true_type()) : write(std::false_type());
  if (!q.has_indices) return;

  // In a narrower T the spike's element is computed afresh, so that it is rounded only once.
  constexpr bool kIsExact = std::is_same_v<T, A>;
  Vec<A> v = -g * (spikes.weight * p.kept);
  if constexpr (!kIsExact) {
    Vec<A> softmax[] = {spikes.template logits<T>(tiling, tile, x) - max - log_sum};
    exp_nonpositive<A>(softmax);
    v = g_mass * softmax[0] - g * (spikes.weight * (p.kept + p.spread));
  }
  T values[kLanes<A>];
  store_vector<A>(values, v);
  for (int row = 0; row < tile.rows; ++row) {
    if (spikes.columns[row] < 0) continue;
    T& element = *grad.template at<T>(row, spikes.columns[row]);
    if constexpr (kIsExact) {
      element += values[row];
    } else {
      element = values[row];
    }
  }
}

template <class T, class A = Accumulator<T>>
void backward(const Arguments& arguments) {
  const Problem<A> p(arguments);
  with_form<T>(p, [&](auto form) {
    constexpr Form kForm = decltype(form)::value;
    parallel_for(p.tiling.tiles(), p.tiling.grain(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) backward_tile<kForm, T>(p, i);
    });
  });
}

HOST_FLOAT_KERNEL(MYDEV_CROSS_ENTROPY_FORWARD, forward);
HOST_FLOAT_KERNEL(MYDEV_CROSS_ENTROPY_BACKWARD, backward);

}  // namespace
}  // namespace host::MYDEV_ISA
