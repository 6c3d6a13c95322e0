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

HOST_PRODUCT_KERNEL(MYDEV_MATMUL, matmul, nullptr);

}  // namespace
}  // namespace host::MYDEV_ISA
