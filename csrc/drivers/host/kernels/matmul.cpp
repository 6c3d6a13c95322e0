#include "driver/mydev_kernels.h"
#include "drivers/host/kernels/product.h"

namespace host::MYDEV_ISA {
namespace {

void matmul(const Arguments& arguments) {
  multiply_all(arguments.operands[0].sizes[0], [&](int64_t batch) {
    const auto matrix = [&](int position) {
      const Operand& x = arguments.operands[position];
      return View(x, batch * x.strides[0], {x.sizes[1], x.strides[1]}, {x.sizes[2], x.strides[2]});
    };
    return Product{matrix(0),
                   matrix(1),
                   matrix(2),
                   matrix(3),
                   float(arguments.scalars[0].real),
                   float(arguments.scalars[1].real)};
  });
}

// A call, each matrix and each line of one cost a little to set up. torch is faster on a tiny
// product, on many small ones, and where there are many lines because only one side is long.
bool has_work_per_line(const MydevOperand* operands, const MydevScalar*) {
  const int64_t batch = operands[0].sizes[0];
  int64_t sides[] = {operands[0].sizes[1], operands[0].sizes[2], operands[1].sizes[2]};
  std::ranges::sort(sides);
  const double each = 1. * sides[0] * sides[1] * sides[2];
  return each > (batch >= 16 ? 8192 : 4096) && (sides[1] > 16 || batch * sides[2] <= 1024);
}

HOST_SINGLE_OR_HALF_KERNEL(MYDEV_MATMUL, .run = matmul, .is_worthwhile = has_work_per_line,
                           .multiplies = true);

}  // namespace
}  // namespace host::MYDEV_ISA
