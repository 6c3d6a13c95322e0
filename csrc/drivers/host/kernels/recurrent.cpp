// The weight is packed once for all steps. In each step the threads share out the hidden units: a
// thread multiplies for its units' gates, and then runs their cells.

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/exp_log.h"
#include "drivers/host/kernels/product.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

[[gnu::always_inline]] inline Floats sigmoid(Floats x) {
  Floats e[] = {x < 0 ? x : -x};
  exp_nonpositive<float>(e);
  return (x < 0 ? e[0] : splat(1.f)) / (1 + e[0]);
}

// Near 0, where 1 - e would cancel, it is the series.
[[gnu::always_inline]] inline Floats hyperbolic_tangent(Floats x) {
  Floats e[] = {2 * (x < 0 ? x : -x)};
  exp_nonpositive<float>(e);
  const Floats s = x * x, far = (x < 0 ? e[0] - 1 : 1 - e[0]) / (1 + e[0]);
  const Floats series = -1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835)));
  return s < 0.09f ? x + x * s * series : far;
}

// One vector of hidden units in one row of contiguous matrices, which have one or several gates.
struct Units {
  int64_t row, first, hidden;
  int count;

  Units in_row(int64_t other) const { return {other, first, hidden, count}; }

  [[gnu::always_inline]] Floats get(const Operand& matrix, int gate = 0) const {
    const int64_t at = row * matrix.sizes.back() + gate * hidden + first;
    if (matrix.dtype != MYDEV_FLOAT32 || count != kWidth) return get_any(matrix, at, count);
    return load_vector<float>(reinterpret_cast<const float*>(matrix.data) + at);
  }

  [[gnu::always_inline]] void set(const Operand& matrix, Floats v, int gate = 0) const {
    const int64_t at = row * matrix.sizes.back() + gate * hidden + first;
    if (matrix.dtype != MYDEV_FLOAT32 || count != kWidth) return set_any(matrix, at, count, v);
    store_vector<float>(reinterpret_cast<float*>(matrix.data) + at, v);
  }

  [[gnu::noinline]] static Floats get_any(const Operand& matrix, int64_t at, int count) {
    return with_single_or_half(matrix.dtype, [&]<class T>(T) {
      return load_first(reinterpret_cast<const T*>(matrix.data) + at, count);
    });
  }

  [[gnu::noinline]] static void set_any(const Operand& matrix, int64_t at, int count, Floats v) {
    with_single_or_half(matrix.dtype, [&]<class T>(T) {
      store_first(reinterpret_cast<T*>(matrix.data) + at, count, v);
    });
  }
};

// The product that links the steps, with the weight as one H x H matrix per gate.
class Recurrence {
 public:
  // Forward multiplies by each gate's matrix transposed.
  Recurrence(const Operand& weight, int64_t sequences, bool is_forward)
      : hidden(weight.sizes[1]),
        gates(weight.sizes[0] / hidden),
        panels_(ceil_div(hidden, kTileColumns)),
        blocks_(ceil_div(hidden, kBlockDepth)),
        sequences_(sequences),
        panel_size_(hidden * kTileColumns + 16),
        sum_stride_(gates * panels_ * kTileColumns + 16),
        weights_(gates * panels_ * panel_size_),
        lefts_((is_forward ? 2 : gates) * blocks_ * sequences * kLeftStride),
        sums_(sequences * sum_stride_) {
    const View first(weight, 0, {hidden, hidden}, {hidden, 1});
    for_pieces(sequences, [&](Span units) {
      for (int gate = 0; gate < gates; ++gate) {
        const View matrix = (is_forward ? first.transposed() : first).moved(gate * hidden * hidden);
        const Lines columns(matrix.columns, units);
        for (int64_t k = 0; k < hidden; k += kBlockDepth) {
          const Lines rows(matrix.rows, Span{0, hidden}.from(k, kBlockDepth));
          read_block(matrix, rows, columns, right(gate, k, units.first));
        }
      }
    });
  }

  // Calls body with spans of units, whose weights fit the second cache.
  template <class Body>
  void for_pieces(int64_t rows, const Body& body) const {
    const int64_t grain = ceil_div(1 << 17, (rows + 4) * gates * (hidden + 64) * kTileColumns);
    parallel_for(panels_, grain, [&](int64_t begin, int64_t end) {
      const Span own{0, std::min(hidden, end * kTileColumns)};
      for (int64_t j = begin * kTileColumns; j < own.count; j += 128) body(own.from(j, 128));
    });
  }

  template <class Body>
  [[gnu::always_inline]] void for_vectors(int64_t rows, Span units, const Body& body) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t j = units.first; j < units.end(); j += kWidth) {
        body(Units{row, j, hidden, int(units.from(j, kWidth).count)});
      }
    }
  }

  // sums of gate `to` (+)= one of the left matrices @ the weights of `gate`.
  void multiply(int matrix, int gate, int to, bool adds, int64_t rows, Span units) const {
    for (int64_t k = 0; k < hidden; k += kBlockDepth) {
      multiply_packed({left(matrix, 0, k),
                       right(gate, k, units.first),
                       {sum(to, 0, units.first), sum_stride_},
                       int(rows),
                       int(Span{0, hidden}.from(k, kBlockDepth).count),
                       int(units.count),
                       1,
                       adds || k != 0 ? 1.f : 0.f});
    }
  }

  void set_left(int matrix, const Units& at, Floats v) const {
    store_vector<float>(left(matrix, at.row, at.first), v);
  }

  Floats get_sum(int gate, const Units& at) const {
    return load_vector<float>(sum(gate, at.row, at.first));
  }

  const int64_t hidden, gates;

 private:
  float* left(int matrix, int64_t row, int64_t k) const {
    const int64_t block = matrix * blocks_ + k / kBlockDepth;
    return lefts_ + (block * sequences_ + row) * kLeftStride + k % kBlockDepth;
  }

  Block right(int gate, int64_t k, int64_t unit) const {
    float* const panel = weights_ + (gate * panels_ + unit / kTileColumns) * panel_size_;
    return {panel + k * kTileColumns, kTileColumns, panel_size_};
  }

  float* sum(int gate, int64_t row, int64_t unit) const {
    return sums_ + row * sum_stride_ + gate * panels_ * kTileColumns + unit;
  }

  const int64_t panels_, blocks_, sequences_, panel_size_, sum_stride_;
  const Scratch weights_, lefts_, sums_;
};

// Each step's rows, in the order to take them in.
std::vector<Span> steps_of(const Arguments& arguments, bool is_backward) {
  std::vector<Span> steps;
  for (size_t i = 1; i < arguments.scalars.size(); ++i) {
    steps.push_back({i == 1 ? 0 : steps.back().end(), arguments.scalars[i].integer});
  }
  if (is_backward != (arguments.scalars[0].integer != 0)) std::ranges::reverse(steps);
  return steps;
}

// An LSTM keeps the c that a row started from, and a GRU the hidden share of its new gate.
void recurrent(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const Operand &projected = operands[0], &bias = operands[2], &h = operands[3], &c = operands[4];
  const Operand &output = operands[5], &previous = operands[9], &kept = operands[10];
  const Recurrence r(operands[1], h.sizes[0], true);
  // A step reads h from one left matrix and writes it to the other.
  r.for_vectors(h.sizes[0], {0, r.hidden}, [&](const Units& at) {
    for (const int matrix : {0, 1}) r.set_left(matrix, at, at.get(h));
  });

  int current = 0;
  for (const Span step : steps_of(arguments, false)) {
    r.for_pieces(step.count, [&](Span units) {
      for (int g = 0; g < r.gates; ++g) r.multiply(current, g, g, false, step.count, units);
      r.for_vectors(step.count, units, [&](const Units& state) HOST_INLINE {
        const Units at = state.in_row(step.first + state.row);
        const auto hidden = [&](int g) HOST_INLINE {
          return bias.data ? r.get_sum(g, state) + at.in_row(0).get(bias, g) : r.get_sum(g, state);
        };
        const auto both = [&](int g) HOST_INLINE { return at.get(projected, g) + hidden(g); };
        const Floats old_h = state.get(h);
        Floats gates[4] = {sigmoid(both(0)), sigmoid(both(1))}, to_keep, new_h;
        if (c.data != nullptr) {
          gates[2] = hyperbolic_tangent(both(2)), gates[3] = sigmoid(both(3));
          to_keep = state.get(c);
          const Floats new_c = gates[1] * to_keep + gates[0] * gates[2];
          state.set(c, new_c);
          new_h = gates[3] * hyperbolic_tangent(new_c);
        } else {
          to_keep = hidden(2);
          gates[2] = hyperbolic_tangent(at.get(projected, 2) + gates[0] * to_keep);
          new_h = gates[2] + gates[1] * (old_h - gates[2]);
        }
        state.set(h, new_h), at.set(output, new_h), r.set_left(1 - current, state, new_h);
        if (kept.data == nullptr) return;
        for (int g = 0; g < r.gates; ++g) at.set(projected, gates[g], g);
        at.set(previous, old_h), at.set(kept, to_keep);
      });
    });
    current = 1 - current;
  }
}

void recurrent_backward(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const Operand &gates = operands[2], &previous = operands[3], &kept = operands[4];
  const Operand &grad_h = operands[5], &grad_c = operands[6];
  const Operand &grad_projected = operands[9], &grad_hidden = operands[10];
  const Recurrence r(operands[1], grad_h.sizes[0], false);

  for (const Span step : steps_of(arguments, true)) {
    r.for_pieces(step.count, [&](Span units) {
      r.for_vectors(step.count, units, [&](const Units& state) HOST_INLINE {
        const Units at = state.in_row(step.first + state.row);
        const Floats grad = at.get(operands[0]) + state.get(grad_h), old = at.get(kept);
        const Floats first = at.get(gates, 0), second = at.get(gates, 1), fresh = at.get(gates, 2);
        Floats grads[4];
        if (grad_c.data != nullptr) {
          const Floats out = at.get(gates, 3),
                       shown = hyperbolic_tangent(second * old + first * fresh);
          const Floats of_c = state.get(grad_c) + grad * out * (1 - shown * shown);
          grads[0] = of_c * fresh * first * (1 - first);
          grads[1] = of_c * old * second * (1 - second);
          grads[2] = of_c * first * (1 - fresh * fresh);
          grads[3] = grad * shown * out * (1 - out);
          state.set(grad_c, of_c * second), state.set(grad_h, Floats{});
          for (int g = 0; g < 4; ++g) at.set(grad_projected, grads[g], g);
        } else {
          grads[2] = grad * (1 - second) * (1 - fresh * fresh);
          grads[1] = grad * (at.get(previous) - fresh) * second * (1 - second);
          grads[0] = grads[2] * old * first * (1 - first);
          state.set(grad_h, grad * second);
          for (int g = 0; g < 3; ++g) at.set(grad_projected, grads[g], g);
          grads[2] *= first;
          for (int g = 0; g < 3; ++g) at.set(grad_hidden, grads[g], g);
        }
        for (int g = 0; g < r.gates; ++g) r.set_left(g, state, grads[g]);
      });
    });
    r.for_pieces(step.count, [&](Span units) {
      for (int g = 0; g < r.gates; ++g) r.multiply(g, g, 0, g != 0, step.count, units);
      r.for_vectors(step.count, units, [&](const Units& state) HOST_INLINE {
        state.set(grad_h, state.get(grad_h) + r.get_sum(0, state));
      });
    });
  }
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_RECURRENT_FORWARD, recurrent);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_RECURRENT_BACKWARD, recurrent_backward);

}  // namespace
}  // namespace host::MYDEV_ISA
