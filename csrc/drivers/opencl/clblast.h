// CLBlast, a tuned BLAS for OpenCL. It is looked up at run time, and may be missing.
#pragma once

#include "drivers/opencl/kernel_table.h"

namespace opencl {

// For a call of MYDEV_MATMUL. Returns false, and does nothing, if it is not one for CLBlast.
bool multiply_in_clblast(const Call& call);

}  // namespace opencl
