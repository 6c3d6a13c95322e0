// The weight is packed once for all steps. The threads share out the sequences, or else in each
// step the hidden units. A thread multiplies for its own gates, and then runs their cells.

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/exp_log.h"
#include "drivers/host/kernels/product.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

// Each is one long chain of dependent operations, so several vectors take it together.
using Several = Floats[4];

void sigmoid(Several& x) {
  Several e;
  unrolled<4>([&](int i) HOST_INLINE { e[i] = x[i] < 0 ? x[i] : -x[i]; });
  exp_nonpositive<float>(e);
  unrolled<4>([&](int i) HOST_INLINE { x[i] = (x[i] < 0 ? e[i] : splat(1.f)) / (1 + e[i]); });
}

// Near 0, where 1 - e would cancel, it is the series.
void hyperbolic_tangent(Several& all) {
  Several e;
  unrolled<4>([&](int i) HOST_INLINE { e[i] = 2 * (all[i] < 0 ? all[i] : -all[i]); });
  exp_nonpositive<float>(e);
  unrolled<4>([&](int i) HOST_INLINE {
    const Floats x = all[i], s = x * x, far = (x < 0 ? e[i] - 1 : 1 - e[i]) / (1 + e[i]);
    const Floats series = -1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835)));
    all[i] = s < 0.09f ? x + x * s * series : far;
  });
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

  // Calls body(the step's number, its first row, some of its sequences). A thread that has its own
  // sequences waits for no other, but reads all of the weight in each step.
  template <class Body>
  void for_steps(const std::vector<Span>& steps, const Body& body) const {
    const int64_t threads = runtime->thread_count(), each = sequences_ / threads;
    const int64_t shares = each >= std::clamp<int64_t>(hidden / 16, 4, 32) ? threads : 1;
    parallel_for(shares, 1, [&](int64_t begin, int64_t end) {
      for (size_t number = 0; number < steps.size(); ++number) {
        for (int64_t share = begin; share < end; ++share) {
          const Span own = Span{0, sequences_}.share(share, shares, 1);
          const Span rows = Span{0, steps[number].count}.from(own.first, own.count);
          if (rows.count > 0) body(number, steps[number].first, rows);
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
  [[gnu::always_inline]] void for_vectors(Span rows, Span units, const Body& body) const {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      for (int64_t j = units.first; j < units.end(); j += kWidth) {
        body(Units{row, j, hidden, int(units.from(j, kWidth).count)});
      }
    }
  }

  // Calls use(units, activation(argument(units))) for each vector.
  template <class Argument, class Use>
  [[gnu::always_inline]] void activate(Span rows, Span units, void (*activation)(Several&),
                                       const Argument& argument, const Use& use) const {
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      for (int64_t j = units.first; j < units.end(); j += 4 * kWidth) {
        const auto nth = [&](int i) {
          return Units{row, j + i * kWidth, hidden, int(units.from(j + i * kWidth, kWidth).count)};
        };
        const int count = ceil_div(units.from(j, 4 * kWidth).count, kWidth);
        Several values = {};
        for (int i = 0; i < count; ++i) values[i] = argument(nth(i));
        activation(values);
        for (int i = 0; i < count; ++i) use(nth(i), values[i]);
      }
    }
  }

  // sums of gate `to` (+)= one of the left matrices @ the weights of `gate`.
  void multiply(int matrix, int gate, int to, bool adds, Span rows, Span units) const {
    for (int64_t k = 0; k < hidden; k += kBlockDepth) {
      multiply_packed({left(matrix, rows.first, k),
                       right(gate, k, units.first),
                       {sum(to, rows.first, units.first), sum_stride_},
                       int(rows.count),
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

  void set_sum(int gate, const Units& at, Floats v) const {
    store_vector<float>(sum(gate, at.row, at.first), v);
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
  const bool is_lstm = c.data != nullptr, keeps = kept.data != nullptr;
  // A step reads h from one left matrix and writes it to the other.
  r.for_vectors({0, h.sizes[0]}, {0, r.hidden}, [&](const Units& at) {
    for (const int matrix : {0, 1}) r.set_left(matrix, at, at.get(h));
  });

  r.for_steps(steps_of(arguments, false), [&](size_t number, int64_t first_row, Span rows) {
    const int current = number % 2;
    r.for_pieces(rows.count, [&](Span units) {
      for (int g = 0; g < r.gates; ++g) r.multiply(current, g, g, false, rows, units);
      const auto own = [&](const Units& state) { return state.in_row(first_row + state.row); };
      const auto hidden = [&](const Units& state, int g) HOST_INLINE {
        return bias.data ? r.get_sum(g, state) + state.in_row(0).get(bias, g) : r.get_sum(g, state);
      };
      // Each gate's sum becomes its activation.
      for (int g = 0; g < r.gates; ++g) {
        const auto sum = [&](const Units& state) HOST_INLINE {
          if (is_lstm || g != 2) return own(state).get(projected, g) + hidden(state, g);
          if (keeps) own(state).set(kept, hidden(state, g));
          return own(state).get(projected, g) + r.get_sum(0, state) * hidden(state, g);
        };
        r.activate(rows, units, g == 2 ? hyperbolic_tangent : sigmoid, sum,
                   [&](const Units& state, Floats gate) HOST_INLINE {
                     r.set_sum(g, state, gate);
                     if (keeps) own(state).set(projected, gate, g);
                   });
      }
      const auto finish = [&](const Units& state, Floats new_h) HOST_INLINE {
        if (keeps) own(state).set(previous, state.get(h));
        state.set(h, new_h), own(state).set(output, new_h), r.set_left(1 - current, state, new_h);
      };
      if (!is_lstm) {
        return r.for_vectors(rows, units, [&](const Units& state) HOST_INLINE {
          const Floats fresh = r.get_sum(2, state);
          finish(state, fresh + r.get_sum(1, state) * (state.get(h) - fresh));
        });
      }
      const auto update_c = [&](const Units& state) HOST_INLINE {
        const Floats old_c = state.get(c), new_c = r.get_sum(1, state) * old_c +
                                                   r.get_sum(0, state) * r.get_sum(2, state);
        if (keeps) own(state).set(kept, old_c);
        state.set(c, new_c);
        return new_c;
      };
      r.activate(rows, units, hyperbolic_tangent, update_c,
                 [&](const Units& state, Floats shown)
                     HOST_INLINE { finish(state, r.get_sum(3, state) * shown); });
    });
  });
}

void recurrent_backward(const Arguments& arguments) {
  const std::vector<Operand>& operands = arguments.operands;
  const Operand &gates = operands[2], &previous = operands[3], &kept = operands[4];
  const Operand &grad_output = operands[0], &grad_h = operands[5], &grad_c = operands[6];
  const Operand &grad_projected = operands[9], &grad_hidden = operands[10];
  const Recurrence r(operands[1], grad_h.sizes[0], false);

  r.for_steps(steps_of(arguments, true), [&](size_t, int64_t first_row, Span rows) {
    r.for_pieces(rows.count, [&](Span units) {
      const auto own = [&](const Units& state) { return state.in_row(first_row + state.row); };
      const auto new_c = [&](const Units& state) HOST_INLINE {
        const Units at = own(state);
        return at.get(gates, 1) * at.get(kept) + at.get(gates, 0) * at.get(gates, 2);
      };
      const auto lstm_cell = [&](const Units& state, Floats shown) HOST_INLINE {
        const Units at = own(state);
        const Floats in = at.get(gates, 0), forget = at.get(gates, 1), fresh = at.get(gates, 2);
        const Floats out = at.get(gates, 3), grad = at.get(grad_output) + state.get(grad_h);
        const Floats of_c = state.get(grad_c) + grad * out * (1 - shown * shown);
        const Floats grads[] = {of_c * fresh * in * (1 - in),
                                of_c * at.get(kept) * forget * (1 - forget),
                                of_c * in * (1 - fresh * fresh), grad * shown * out * (1 - out)};
        state.set(grad_c, of_c * forget), state.set(grad_h, Floats{});
        for (int g = 0; g < 4; ++g)
          at.set(grad_projected, grads[g], g), r.set_left(g, state, grads[g]);
      };
      const auto gru_cell = [&](const Units& state) HOST_INLINE {
        const Units at = own(state);
        const Floats reset = at.get(gates, 0), update = at.get(gates, 1), fresh = at.get(gates, 2);
        const Floats grad = at.get(grad_output) + state.get(grad_h);
        const Floats of_fresh = grad * (1 - update) * (1 - fresh * fresh);
        Floats grads[] = {of_fresh * at.get(kept) * reset * (1 - reset),
                          grad * (at.get(previous) - fresh) * update * (1 - update), of_fresh};
        state.set(grad_h, grad * update);
        for (int g = 0; g < 3; ++g) at.set(grad_projected, grads[g], g);
        grads[2] *= reset;
        for (int g = 0; g < 3; ++g)
          at.set(grad_hidden, grads[g], g), r.set_left(g, state, grads[g]);
      };
      grad_c.data ? r.activate(rows, units, hyperbolic_tangent, new_c, lstm_cell)
                  : r.for_vectors(rows, units, gru_cell);
    });
    r.for_pieces(rows.count, [&](Span units) {
      for (int g = 0; g < r.gates; ++g) r.multiply(g, g, 0, g != 0, rows, units);
      r.for_vectors(rows, units, [&](const Units& state) HOST_INLINE {
        state.set(grad_h, state.get(grad_h) + r.get_sum(0, state));
      });
    });
  });
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_RECURRENT_FORWARD, .run = recurrent);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_RECURRENT_BACKWARD, .run = recurrent_backward);

}  // namespace
}  // namespace host::MYDEV_ISA
