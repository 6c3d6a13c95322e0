// Every form of cross-entropy is, for one row with logits x,
//
//   loss = -sum_c q[c] * log_softmax(x)[c],      d loss / d x[c] = sum(q) * softmax(x)[c] - q[c],
//
// where q[c] = weight[c] * ((1 - smoothing) * target[c] + smoothing / C), and a class index stands
// for a one-hot target. q has a dense part (probabilities, smoothing), which vectors handle, and a
// spike at the class index, which is one scalar a row.
#pragma once

#include <cmath>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/tiling.h"

namespace host::MYDEV_ISA {

// What forward leaves for each row. The log-sum-exp is kept as its two terms, since adding them
// would round away the second when logits are large.
enum State { kMax, kLogSum, kMass };
static_assert(kMass + 1 == MYDEV_CROSS_ENTROPY_STATE);

// The operands and scalars that forward and backward share.
template <class A>
struct Problem {
  explicit Problem(const Arguments& arguments)
      : has_indices(arguments.operands[1].dtype == MYDEV_INT64),
        logits(Matrix::of(arguments.operands[0])),
        target((has_indices ? Matrix::per_row : Matrix::of)(arguments.operands[1])),
        weight(Matrix::per_column(arguments.operands[2])),
        loss(Matrix::per_row(arguments.operands[3])),
        state(Matrix::of(arguments.operands[4])),
        divisor(reinterpret_cast<A*>(arguments.operands[5].data)),
        grad_logits(Matrix::of(arguments.operands.size() > 6 ? arguments.operands[6] : Operand{})),
        grad_target(Matrix::of(arguments.operands.size() > 7 ? arguments.operands[7] : Operand{})),
        tiling(arguments.operands[0].sizes,
               {&logits, &target, &weight, &loss, &state, &grad_logits, &grad_target}),
        reduction(arguments.scalars[0].integer),
        ignore_index(arguments.scalars[1].integer),
        kept(1 - arguments.scalars[2].real),
        spread(arguments.scalars[2].real / tiling.columns()),
        has_dense_part(!has_indices || arguments.scalars[2].real != 0) {}

  bool is_class(int64_t index) const { return index >= 0 && index < tiling.columns(); }

  bool has_indices;
  Matrix logits, target, weight, loss, state;  // In backward, `loss` is its gradient.
  A* divisor;
  Matrix grad_logits, grad_target;
  Tiling<A> tiling;
  int64_t reduction, ignore_index;
  A kept, spread;
  bool has_dense_part;
};

// What the compiler may take as known, and so keep out of the loops. Most calls are plain: they
// have no weight, and the lanes of the logits, of their gradient and of any probabilities adjoin.
enum class Form { kAny, kPlainIndices, kPlainProbabilities };

template <Form kForm, class T, class A>
[[gnu::always_inline]] inline Strip<A> adjoining_if_plain(Strip<A> strip) {
  if (kForm != Form::kAny) strip.lane_stride = sizeof(T);
  return strip;
}

// Calls body with the form as a constant.
template <class T, class A, class Body>
void with_form(const Problem<A>& p, const Body& body) {
  const auto adjoins = [&](const Matrix& matrix, size_t size) {
    return !matrix || p.tiling.strip(matrix, p.tiling.tile(0)).lane_stride == int64_t(size);
  };
  // Each form is a copy of the kernel to compile, so only the common dtypes have them.
  if constexpr (!std::is_same_v<T, double>) {
    if (!p.weight && !p.grad_target && adjoins(p.logits, sizeof(T)) &&
        adjoins(p.grad_logits, sizeof(T))) {
      if (!p.has_dense_part) return body(std::integral_constant<Form, Form::kPlainIndices>());
      if constexpr (std::is_same_v<T, float>) {
        if (p.target.dtype == MYDEV_FLOAT32 && adjoins(p.target, 4)) {
          return body(std::integral_constant<Form, Form::kPlainProbabilities>());
        }
      }
    }
  }
  body(std::integral_constant<Form, Form::kAny>());
}

// q, for the rows of one tile.
template <class A>
struct Coefficients {
  [[gnu::always_inline]] Coefficients(const Problem<A>& p, const typename Tiling<A>::Tile& tile,
                                      Form form)
      : target(p.tiling.strip(p.target, tile)),
        weight(form == Form::kAny ? p.tiling.strip(p.weight, tile) : Strip<A>{}),
        kept(p.kept),
        spread(p.spread),
        has_indices(form == Form::kAny ? p.has_indices : form == Form::kPlainIndices),
        has_dense_part(form == Form::kAny ? p.has_dense_part : !has_indices) {
    if (form != Form::kPlainProbabilities) return;
    target.dtype = MYDEV_FLOAT32;
    target.lane_stride = sizeof(float);
  }

  [[gnu::always_inline]] Vec<A> weighted(Vec<A> v, int64_t step, int count) const {
    return weight ? v * weight.load_any(step, count) : v;
  }
  [[gnu::always_inline]] Vec<A> dense(int64_t step, int count) const {
    if (target.dtype == MYDEV_INT64) return weighted(splat(spread), step, count);
    return weighted(target.load_any(step, count) * kept + spread, step, count);
  }
  int64_t class_index(int row) const { return *target.template at<int64_t>(row); }
  A class_weight(int64_t index) const { return weight ? weight.get(0, index) : 1; }

  Strip<A> target, weight;
  A kept, spread;
  bool has_indices, has_dense_part;
};

// The class indices of a tile's rows, with a lane for each. Probabilities have none.
template <class A>
struct Spikes {
  [[gnu::always_inline]] Spikes(const Problem<A>& p, const typename Tiling<A>::Tile& tile,
                                const Coefficients<A>& q) {
    if (!q.has_indices) return;
    bool all_count = true;
    for (int row = tile.rows - 1; row >= 0; --row) {
      const int64_t index = columns[row] = q.class_index(row);
      if (p.is_class(index) && index != p.ignore_index) continue;
      if (index != p.ignore_index) bad_row = row;
      columns[row] = -1;
      all_count = false;
    }
    if (all_count && !q.weight) return;
    is_ignored =
        p.tiling.by_row(tile, [&](int row) { return q.class_index(row) == p.ignore_index; }) != 0;
    // A bad index spoils its row.
    weight = p.tiling.by_row(
        tile, [&](int row) { return columns[row] >= 0 ? q.class_weight(columns[row]) : NAN; });
    weight = is_ignored ? Vec<A>{} : weight;
  }

  template <class T>
  [[gnu::always_inline]] Vec<A> logits(const Tiling<A>& tiling,
                                       const typename Tiling<A>::Tile& tile,
                                       const Strip<A>& x) const {
    const auto logit = [&](int row) HOST_INLINE {
      return *x.template at<T>(row, std::max<int64_t>(columns[row], 0));
    };
    return tiling.template by_row<T>(tile, logit);
  }

  Vec<A> weight = splat<A>(1);
  Vec<IntegerLike<A>> is_ignored{};
  int64_t columns[kLanes<A>];  // -1 where a row has no spike.
  int bad_row = -1;            // The first whose index is out of range.
};

}  // namespace host::MYDEV_ISA
