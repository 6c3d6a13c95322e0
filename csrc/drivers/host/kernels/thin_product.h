// A product of few rows uses each value of b too seldom to pay for a copy, so it reads b in place.
#pragma once

#include "drivers/host/kernels/product.h"

namespace host::MYDEV_ISA {

bool is_thin(const Product& product);
// For all its rows, on this thread.
void multiply_thin(const Product& product, Span columns);

}  // namespace host::MYDEV_ISA
