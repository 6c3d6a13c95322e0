// A channel is finished before the next, so that its later passes find it in a cache.

#include <cmath>

#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/view.h"
#include "drivers/host/parallel.h"

namespace host::MYDEV_ISA {
namespace {

// One channel: a plane of each image, none of which is shorter than a vector.
template <class T>
struct Channel {
  const T* first;
  int64_t images, image_stride, length;

  // Lanes sum a few thousand values at most, and their totals are added in float64.
  template <class Term>
  double sum(const Term& term) const {
    double result = 0;
    Floats sums[4] = {};
    int64_t pending = 0;
    const auto settle = [&]() HOST_INLINE {
      result += total(sums[0] + sums[1] + (sums[2] + sums[3]));
      unrolled<4>([&](int i) HOST_INLINE { sums[i] = Floats{}; });
      pending = 0;
    };
    for (int64_t image = 0; image < images; ++image) {
      const T* const plane = first + image * image_stride;
      const auto at = [&](int64_t i) HOST_INLINE { return term(load_vector<float>(plane + i)); };
      int64_t i = 0;
      for (; i + 4 * kWidth <= length; i += 4 * kWidth) {
        unrolled<4>([&](int j) HOST_INLINE { sums[j] += at(i + j * kWidth); });
        if (++pending >= 32) settle();
      }
      for (; i + kWidth <= length; i += kWidth) sums[0] += at(i);
      // The last vector overlaps the one before.
      const auto lane = from_lanes<int32_t>([](int j) { return j; });
      sums[1] += lane >= int32_t(kWidth - (length - i)) ? at(length - kWidth) : Floats{};
      if (++pending >= 32) settle();
    }
    settle();
    return result;
  }

  void normalize(T* to, float center, float scale, float shift) const {
    for (int64_t image = 0; image < images; ++image) {
      const T* const source = first + image * image_stride;
      T* const target = to + image * image_stride;
      const auto step = [=](int64_t i) HOST_INLINE {
        store_vector<float>(target + i, (load_vector<float>(source + i) - center) * scale + shift);
      };
      const int64_t last = length - kWidth;
      for (int64_t i = 0; i < last; i += kWidth) step(i);
      step(last);
    }
  }
};

template <class T>
void normalize_channel(const Arguments& arguments, int64_t c) {
  const std::vector<Operand>& operands = arguments.operands;
  const auto own = [&](int position) {
    return operands[position].data ? reinterpret_cast<float*>(operands[position].data) + c
                                   : nullptr;
  };
  const Dims& sizes = operands[0].sizes;
  const Channel<T> x{reinterpret_cast<const T*>(operands[0].data) + c * sizes[2], sizes[0],
                     sizes[1] * sizes[2], sizes[2]};
  const double count = sizes[0] * sizes[2];
  // The rough mean's error shows in the differences from it, which sum far more exactly.
  const float rough = x.sum([](Floats v) { return v; }) / count;
  const float error = std::isfinite(rough) ? x.sum([=](Floats v) { return v - rough; }) / count : 0;
  const float mean = *own(6) = rough + error;
  const double squares = x.sum([=](Floats v) { return (v - mean) * (v - mean); });
  const double momentum = arguments.scalars[0].real, eps = arguments.scalars[1].real;
  const float invstd = *own(7) =
      squares == 0 && eps == 0 ? 0 : 1 / std::sqrt(squares / count + eps);
  x.normalize(reinterpret_cast<T*>(operands[5].data) + c * sizes[2], mean,
              own(1) ? invstd * *own(1) : invstd, own(2) ? *own(2) : 0);
  if (own(8) == nullptr) return;
  *own(8) = momentum * mean + (1 - momentum) * *own(8);
  *own(9) = momentum * squares / (count - 1) + (1 - momentum) * *own(9);
}

void batch_norm(const Arguments& arguments) {
  const Operand& input = arguments.operands[0];
  const int64_t grain = ceil_div(16384, input.sizes[0] * input.sizes[2] + 64);
  parallel_for(input.sizes[1], grain, [&](int64_t begin, int64_t end) {
    with_single_or_half(input.dtype, [&]<class T>(T) {
      for (int64_t c = begin; c < end; ++c) normalize_channel<T>(arguments, c);
    });
  });
}

bool has_planes_of_a_vector(const MydevOperand* operands, const MydevScalar*) {
  return operands[0].sizes[2] >= kWidth;
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_BATCH_NORM_FORWARD, .run = batch_norm,
                           .can_take = has_planes_of_a_vector);

}  // namespace
}  // namespace host::MYDEV_ISA
