// Attention in blocks of queries and keys, with the running softmax of FlashAttention (Dao and
// others, 2022). The scores of a block never leave the cache. Backward computes them again:
//
//   P = exp(scores - logsumexp),   dS = P * (dO @ V^T - sum(dO * O)),
//   dV = P^T @ dO,   dK = scale * dS^T @ Q,   dQ = scale * dS @ K.

#include <cmath>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/exp_log.h"
#include "drivers/host/kernels/product.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

constexpr int kQueries = 48, kKeys = kBlockDepth;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

void load_rows(const View& from, Span rows, Span columns, Block to) {
  read_block(from, {from.rows, rows}, {from.columns, columns}, to);
}

void store_rows(Block from, const View& to, Span rows, Span columns) {
  write_block(from, to, {to.rows, rows}, {to.columns, columns});
}

// One head of key and value. The queries of all heads that use it are the rows of one matrix.
struct Head {
  Head(const Arguments& arguments, int64_t index)
      : operands(arguments.operands),
        heads(operands[1].sizes[1]),
        batch(index / heads),
        head(index % heads),
        length(operands[0].sizes[2]),
        queries{0, operands[0].sizes[1] / heads * length},
        keys{0, operands[1].sizes[2]},
        features{0, operands[0].sizes[3]},
        stride(ceil_div(features.count, 16) * 16 | 16),
        scale(arguments.scalars[0].real),
        is_causal(arguments.scalars[1].integer != 0) {}

  enum Which {
    kQuery,
    kKey,
    kValue,
    kMask,
    kOutput,
    kLogSumExp,
    kGrad,
    kGradQuery,
    kGradKey,
    kGradValue
  };

  View view(Which position) const {
    const Operand& x = operands[position];
    const int64_t group = x.sizes[1] / heads;
    return {x,
            batch * x.strides[0] + head * group * x.strides[1],
            Axis(group, x.strides[1]).add({x.sizes[2], x.strides[2]}),
            {x.sizes[3], x.strides[3]}};
  }

  float& logsumexp(int64_t row) const {
    const Operand& x = operands[kLogSumExp];
    const int64_t own_head = head * (x.sizes[1] / heads) + row / length;
    return reinterpret_cast<float*>(
        x.data)[batch * x.strides[0] + own_head * x.strides[1] + row % length * x.strides[2]];
  }

  // How many of these keys some of these queries see.
  int64_t seen(Span rows, Span some_keys) const {
    const int64_t last = std::min(rows.first % length + rows.count, length) - 1;
    return is_causal ? std::clamp<int64_t>(last + 1 - some_keys.first, 0, some_keys.count)
                     : some_keys.count;
  }

  // Fills whole vectors of `scores`, with -inf for the keys that a query does not see.
  void score(Span rows, Span some_keys, const float* query, Block turned_keys, Block scores) const {
    const bool has_mask = operands[kMask].data != nullptr;
    if (has_mask) load_rows(view(kMask), rows, some_keys, scores);
    multiply_packed({query, turned_keys, scores, int(rows.count), int(features.count),
                     int(some_keys.count), scale, has_mask ? 1.f : 0.f});
    for (int i = 0; i < rows.count; ++i) {
      const int own = seen({rows.first + i, 1}, some_keys);
      for (int j = own / kWidth * kWidth; j < some_keys.count; j += kWidth) {
        float* const place = scores.at(i, 0) + j;
        store_vector<float>(place,
                            first_lanes<float>(load_vector<float>(place), own - j, kMinusInfinity));
      }
    }
  }

  const std::vector<Operand>& operands;
  const int64_t heads, batch, head, length;
  const Span queries, keys, features;
  const int64_t stride;  // For rows of features: an odd number of cache lines.
  const float scale;
  const bool is_causal;
};

// Calls use(place, e^(score - shift)) for each vector of a row of scores.
template <class Use>
[[gnu::always_inline]] inline void exponentiate(float* scores, int count, float shift,
                                                const Use& use) {
  const auto step = [&]<int kCount>(float* first) HOST_INLINE {
    Floats x[kCount];
    unrolled<kCount>([&](int i)
                         HOST_INLINE { x[i] = load_vector<float>(first + i * kWidth) - shift; });
    exp_nonpositive<float>(x);
    unrolled<kCount>([&](int i) HOST_INLINE { use(first + i * kWidth, x[i]); });
  };
  int j = 0;
  for (; j + 3 * kWidth < count; j += 4 * kWidth) step.template operator()<4>(scores + j);
  for (; j < count; j += kWidth) step.template operator()<1>(scores + j);
}

void scale_row(float* row, int64_t count, float factor) {
  for (int j = 0; j < count; j += kWidth) {
    store_vector<float>(row + j, load_vector<float>(row + j) * factor);
  }
}

struct RunningSoftmax {
  // Turns more scores into weights. Returns what the earlier weights must be multiplied by.
  float add(float* scores, int count) {
    Floats largest = splat(most);
    for (int j = 0; j < count; j += kWidth)
      largest = maximum(load_vector<float>(scores + j), largest);
    const float before =
        std::exchange(most, fold<float>(largest, [](auto a, auto b) { return maximum(a, b); }));
    Floats sums{};
    exponentiate(scores, count, shift(), [&](float* place, Floats weights) HOST_INLINE {
      store_vector<float>(place, weights);
      sums += weights;
    });
    const float factor = before == most || before == kMinusInfinity ? 1 : std::exp(before - most);
    sum = sum * factor + total(sums);
    return factor;
  }

  // A row of all -inf has no finite maximum; shifting by 0 keeps exp() from giving NaN.
  float shift() const { return most == kMinusInfinity ? 0 : most; }

  float most = kMinusInfinity, sum = 0;
};

// Hands out this thread's memory, which it keeps: mapping it anew would cost more than a short
// call's arithmetic.
class Matrices {
 public:
  // With kLeftStride, so that it can be either factor of a product.
  Block take(int rows) { return {std::exchange(next_, next_ + rows * kLeftStride), kLeftStride}; }
  Block take_rows(int rows, const Head& h) { return {take(rows).data, h.stride}; }
  Block take_turned_keys(const Head& h) {
    return {take(kKeys).data, kTileColumns, h.features.count * kTileColumns + 16};
  }

 private:
  static float* memory() {
    thread_local const Scratch kept((6 * kKeys + 3 * kQueries) * kLeftStride);
    return kept;
  }

  float* next_ = memory();
};

constexpr int kRowsAtOnce = 10 * kQueries;

void attend(const Head& h, Span rows) {
  Matrices matrices;
  const Block keys = matrices.take_turned_keys(h), values = matrices.take_rows(kKeys, h);
  const Block query = matrices.take(kQueries), scores = matrices.take(kQueries);
  const Block outputs = matrices.take_rows(kRowsAtOnce, h);
  RunningSoftmax softmax[kRowsAtOnce];

  const Span all_keys{0, h.seen(rows, h.keys)};
  for (int64_t j = 0; j < all_keys.count; j += kKeys) {
    const Span some_keys = all_keys.from(j, kKeys);
    load_rows(h.view(h.kKey).transposed(), h.features, some_keys, keys);
    load_rows(h.view(h.kValue), some_keys, h.features, values);
    for (int first = 0; first < rows.count; first += kQueries) {
      const Span some = rows.from(rows.first + first, kQueries);
      const int seen = h.seen(some, some_keys);
      if (seen == 0) continue;
      load_rows(h.view(h.kQuery), some, h.features, query);
      h.score(some, {j, seen}, query.data, keys, scores);
      for (int i = 0; i < some.count; ++i) {
        const float factor = softmax[first + i].add(scores.at(i, 0), seen);
        if (factor != 1) scale_row(outputs.at(first + i, 0), h.features.count, factor);
      }
      multiply_packed({scores.data,
                       values,
                       {outputs.at(first, 0), h.stride},
                       int(some.count),
                       seen,
                       int(h.features.count),
                       1,
                       j == 0 ? 0.f : 1.f});
    }
  }
  for (int i = 0; i < rows.count; ++i) {
    const float sum = softmax[i].sum == 0 ? 1 : softmax[i].sum;
    scale_row(outputs.at(i, 0), h.features.count, 1 / sum);
    h.logsumexp(rows.first + i) = softmax[i].shift() + std::log(sum);
  }
  store_rows(outputs, h.view(h.kOutput), rows, h.features);
}

// How many heads are worth a thread's while.
int64_t heads_per_thread(const Head& h) {
  return ceil_div(1 << 17, (h.queries.count + 8) * (h.keys.count + 8) * (h.features.count + 8));
}

void attention(const Arguments& arguments) {
  const Head first(arguments, 0);
  const int64_t heads = arguments.operands[1].sizes[0] * first.heads;
  const int64_t step = first.queries.even_step(kRowsAtOnce, kQueries);
  const int64_t pieces = ceil_div(first.queries.count, step);
  parallel_for(heads * pieces, heads_per_thread(first), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Head h(arguments, i / pieces);
      attend(h, h.queries.from(i % pieces * step, step));
    }
  });
}

// The gradients of key and value are summed transposed, so that P and dS are right factors as they
// lie. `grad_queries` has room for all rows, and `dots` for their sum(dO * O).
void attend_backward(const Head& h, Block grad_queries, float* dots) {
  Matrices m;
  const Block turned_keys = m.take_turned_keys(h), turned_values = m.take_turned_keys(h);
  const Block keys = m.take_rows(kKeys, h);
  const Block grad_keys = m.take(kKeys), grad_values = m.take(kKeys), turned = m.take(kKeys);
  const Block left = m.take(kQueries), weights = m.take(kQueries), grad_scores = m.take(kQueries);
  const int features = h.features.count;

  for (int64_t first = 0; first < h.queries.count; first += kQueries) {
    const Span some = h.queries.from(first, kQueries);
    load_rows(h.view(h.kOutput), some, h.features, left),
        load_rows(h.view(h.kGrad), some, h.features, weights);
    for (int i = 0; i < some.count; ++i) {
      Floats dot{};
      for (int v = 0; v * kWidth < features; ++v) {
        const Floats terms =
            load_vector<float>(left.at(i, v)) * load_vector<float>(weights.at(i, v));
        dot += first_lanes<float>(terms, features - v * kWidth, 0);
      }
      dots[first + i] = total(dot);
    }
  }

  for (int64_t j = 0; j < h.keys.count; j += kKeys) {
    const Span some_keys = h.keys.from(j, kKeys);
    load_rows(h.view(h.kKey), some_keys, h.features, keys);
    load_rows(h.view(h.kKey).transposed(), h.features, some_keys, turned_keys);
    load_rows(h.view(h.kValue).transposed(), h.features, some_keys, turned_values);
    for (const Block& sums : {grad_keys, grad_values}) {
      std::memset(sums.data, 0, features * kLeftStride * sizeof(float));
    }
    for (int64_t first = 0; first < h.queries.count; first += kQueries) {
      const Span some = h.queries.from(first, kQueries);
      const int rows = some.count, seen = h.seen(some, some_keys);
      if (seen == 0) continue;
      load_rows(h.view(h.kGrad), some, h.features, left);
      multiply_packed({left.data, turned_values, grad_scores, rows, features, seen, 1, 0});
      load_rows(h.view(h.kQuery), some, h.features, left);
      h.score(some, {j, seen}, left.data, turned_keys, weights);
      for (int i = 0; i < rows; ++i) {
        const float dot = dots[first + i];
        const int64_t apart = grad_scores.data - weights.data;
        exponentiate(weights.at(i, 0), seen, h.logsumexp(first + i),
                     [&](float* place, Floats p) HOST_INLINE {
                       store_vector<float>(place, p);
                       store_vector<float>(place + apart,
                                           p * (load_vector<float>(place + apart) - dot));
                     });
      }
      load_rows(h.view(h.kGrad).transposed(), h.features, some, turned);
      multiply_packed({turned.data, weights, grad_values, features, rows, seen, 1, 1});
      load_rows(h.view(h.kQuery).transposed(), h.features, some, turned);
      multiply_packed({turned.data, grad_scores, grad_keys, features, rows, seen, h.scale, 1});
      multiply_packed({grad_scores.data,
                       keys,
                       {grad_queries.at(first, 0), h.stride},
                       rows,
                       seen,
                       features,
                       h.scale,
                       j == 0 ? 0.f : 1.f});
    }
    store_rows(grad_keys, h.view(h.kGradKey).transposed(), h.features, some_keys);
    store_rows(grad_values, h.view(h.kGradValue).transposed(), h.features, some_keys);
  }
  for (int64_t first = 0; first < h.queries.count; first += Lines::kMost) {
    store_rows({grad_queries.at(first, 0), h.stride}, h.view(h.kGradQuery),
               h.queries.from(first, Lines::kMost), h.features);
  }
}

void attention_backward(const Arguments& arguments) {
  const Head first(arguments, 0);
  const int64_t heads = arguments.operands[1].sizes[0] * first.heads;
  parallel_for(heads, heads_per_thread(first), [&](int64_t begin, int64_t end) {
    const Scratch grad_queries(first.queries.count * first.stride), dots(first.queries.count);
    for (int64_t i = begin; i < end; ++i) {
      attend_backward({arguments, i}, {grad_queries, first.stride}, dots);
    }
  });
}

bool has_short_features(const MydevOperand* operands, const MydevScalar*) {
  return operands[0].sizes[3] <= kBlockDepth;
}

// A head costs a little to set up.
bool has_work_per_head(const MydevOperand* operands, const MydevScalar*) {
  const int64_t *query = operands[0].sizes, *key = operands[1].sizes;
  return 1. * query[1] / key[1] * query[2] * key[2] * key[3] > 1024;
}

// One or two queries don't pay for copying many keys, unless torch would have to widen them anyway.
bool has_queries_enough(const MydevOperand* operands, const MydevScalar* scalars) {
  if (!has_work_per_head(operands, scalars)) return false;
  const int64_t *query = operands[0].sizes, *key = operands[1].sizes;
  return query[1] / key[1] * query[2] > 2 || key[2] <= kKeys || operands[0].dtype != MYDEV_FLOAT32;
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_ATTENTION_FORWARD, .run = attention,
                           .is_worthwhile = has_queries_enough, .can_take = has_short_features,
                           .multiplies = true);
HOST_SINGLE_OR_HALF_KERNEL(MYDEV_ATTENTION_BACKWARD, .run = attention_backward,
                           .is_worthwhile = has_work_per_head, .can_take = has_short_features,
                           .multiplies = true);

}  // namespace
}  // namespace host::MYDEV_ISA
