// Which of two values is larger can't be predicted, so a branch on it is slow. Here each lane has
// a window of its own, and selects. Every plane has the same windows, so they are listed once.

#include <algorithm>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/dtypes.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

struct PoolAxis {
  int64_t input, output, window, stride, padding;

  // A step in the padding repeats its neighbour, which changes no result.
  int64_t position(int64_t index, int64_t step) const {
    return std::clamp<int64_t>(index * stride - padding + step, 0, input - 1);
  }
};

// For outputs [first, first + count) of a plane: a vector of positions for each step of the window.
template <class A>
std::vector<Vec<IntegerLike<A>>> list_windows(const PoolAxis& y, const PoolAxis& x, int64_t first,
                                              int64_t count) {
  const int64_t steps = y.window * x.window;
  std::vector<Vec<IntegerLike<A>>> positions((count + kLanes<A> - 1) / kLanes<A> * steps);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = (first + i) / x.output, column = (first + i) % x.output;
    auto* step = &positions[i / kLanes<A> * steps];
    for (int64_t down = 0; down < y.window; ++down) {
      for (int64_t across = 0; across < x.window; ++across) {
        (*step++)[i % kLanes<A>] = y.position(row, down) * x.input + x.position(column, across);
      }
    }
  }
  return positions;
}

template <class T, class A>
void pool(const T* plane, const Vec<IntegerLike<A>>* positions, int64_t steps, int64_t count,
          T* output, int64_t* indices) {
  for (int64_t first = 0; first < count; first += kLanes<A>) {
    Vec<A> most = splat(-std::numeric_limits<A>::infinity());
    Vec<IntegerLike<A>> where = *positions;
    for (int64_t step = 0; step < steps; ++step, ++positions) {
      const auto* lanes = reinterpret_cast<const IntegerLike<A>*>(positions);
      const Vec<A> values = from_lanes<A>([&](int i) { return load_scalar<A>(plane + lanes[i]); });
      const auto wins = (values > most) | (values != values);
      most = wins ? values : most;
      where = wins ? *positions : where;
    }
    for (int i = 0; i < std::min<int64_t>(kLanes<A>, count - first); ++i) {
      store_scalar<A>(output + first + i, most[i]);
      indices[first + i] = where[i];
    }
  }
}

template <class T, class A = Accumulator<T>>
void max_pool(const Arguments& arguments) {
  const Operand &input = arguments.operands[0], &output = arguments.operands[1];
  const auto axis = [&](int i) {
    const auto number = [&](int which) { return arguments.scalars[2 * which + i].integer; };
    return PoolAxis{input.sizes[1 + i], output.sizes[1 + i], number(0), number(1), number(2)};
  };
  const PoolAxis y = axis(0), x = axis(1);
  const int64_t planes = input.sizes[0], size = y.output * x.output, steps = y.window * x.window;

  // A piece is a block of one plane. Its list fits the first cache, and serves the next planes too.
  const int64_t block = std::min(size, std::max<int64_t>(1, 256 / steps) * 16);
  const int64_t pieces = (size + block - 1) / block * planes;
  parallel_for(pieces, 1 + 16384 / (block * steps), [&](int64_t begin, int64_t end) {
    std::vector<Vec<IntegerLike<A>>> positions;
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t plane = piece % planes, first = piece / planes * block;
      const int64_t count = std::min(block, size - first), at = plane * size + first;
      if (piece == begin || plane == 0) positions = list_windows<A>(y, x, first, count);
      pool<T, A>(reinterpret_cast<const T*>(input.data) + plane * y.input * x.input,
                 positions.data(), steps, count, reinterpret_cast<T*>(output.data) + at,
                 reinterpret_cast<int64_t*>(arguments.operands[2].data) + at);
    }
  });
}

// It needs outputs to fill its lanes, and planes to pay for the list of windows.
bool is_worthwhile_pooling(const MydevOperand* operands, const MydevScalar*) {
  const int64_t* output = operands[1].sizes;
  return output[0] >= 4 && output[1] * output[2] >= 8;
}

HOST_FLOAT_KERNEL(MYDEV_MAX_POOL2D, max_pool, is_worthwhile_pooling);

}  // namespace
}  // namespace host::MYDEV_ISA
