#include "drivers/opencl/api.h"

#include <dlfcn.h>

namespace opencl {

bool load_api() {
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return false;
#define OPENCL_LOAD(Result, name, ...)                                       \
  cl.name = reinterpret_cast<decltype(cl.name)>(dlsym(library, "cl" #name)); \
  if (cl.name == nullptr) throw Failure(MYDEV_ERROR, "it needs OpenCL 1.2, for cl" #name);
  OPENCL_FUNCTIONS(OPENCL_LOAD)
#undef OPENCL_LOAD
  return true;
}

void check(Code code, const char* function) {
  if (code == 0) return;
  constexpr Code kAllocationFailure = -4, kOutOfHostMemory = -6, kInvalidBufferSize = -61;
  const bool is_memory =
      code == kAllocationFailure || code == kOutOfHostMemory || code == kInvalidBufferSize;
  throw Failure(is_memory ? MYDEV_ERROR_OUT_OF_MEMORY : MYDEV_ERROR,
                std::string(function) + " failed with OpenCL error " + std::to_string(code));
}

}  // namespace opencl
