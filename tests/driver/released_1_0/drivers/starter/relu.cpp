#include "drivers/starter/kernels.h"

namespace starter {

static void relu(const MydevOperand* operands, const MydevScalar*) {
  for (int64_t i = 0; i < count(operands[1]); ++i) {
    const float x = element<float>(operands[0], i);
    element<float>(operands[1], i) = x < 0 ? 0 : x;  // A NaN stays one.
  }
}

STARTER_KERNEL("relu", MYDEV_FLOAT32, relu);

}  // namespace starter
