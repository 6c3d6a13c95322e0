#include "drivers/opencl/program.h"

#include <algorithm>
#include <deque>

namespace opencl {
namespace {

constexpr const char* kPrelude = R"(
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef struct {
  long offset, dtype, ndim, sizes[MAX_DIMS], strides[MAX_DIMS];
} View;

// Where the element with this row-major number is.
long place(const View* view, long number) {
  long at = view->offset;
  for (long dim = view->ndim - 1; dim > 0; --dim) {
    at += number % view->sizes[dim] * view->strides[dim];
    number /= view->sizes[dim];
  }
  return at + number * view->strides[0];
}

// Leaves in `value` the COMBINE(a, b) of the values of the whole work-group.
#define ACROSS_GROUP(value, COMBINE, shared)                                  \
  shared[get_local_id(0)] = value;                                            \
  for (int width = GROUP / 2; width > 0; width /= 2) {                        \
    barrier(CLK_LOCAL_MEM_FENCE);                                             \
    const int lane = get_local_id(0);                                         \
    if (lane < width) shared[lane] = COMBINE(shared[lane], shared[lane + width]); \
  }                                                                           \
  barrier(CLK_LOCAL_MEM_FENCE);                                               \
  value = shared[0];                                                          \
  barrier(CLK_LOCAL_MEM_FENCE)

// Unlike fmax and fmin, these pass a NaN on, as torch does.
#define GREATER(a, b) ((a) > (b) || isnan(a) ? (a) : (b))
#define LESSER(a, b) ((a) < (b) || isnan(a) ? (a) : (b))
#define SUM(a, b) ((a) + (b))
)";

struct Type {
  const char* name;
  size_t size;
};

Type type_of(MydevDtype dtype) {
  switch (dtype) {
    case MYDEV_UINT8:
      return {"uchar", 1};
    case MYDEV_INT16:
    case MYDEV_FLOAT16:
    case MYDEV_BFLOAT16:
      return {"ushort", 2};
    case MYDEV_INT32:
      return {"int", 4};
    case MYDEV_FLOAT32:
      return {"float", 4};
    case MYDEV_FLOAT64:
      return {"double", 8};
    default:
      return {"long", 8};
  }
}

std::deque<MydevKernelImpl>& kernels() {
  static auto& all = *new std::deque<MydevKernelImpl>;
  return all;
}

}  // namespace

bool add_kernel(MydevKernelImpl kernel) {
  kernels().push_back(std::move(kernel));
  return true;
}

MydevKernel find_kernel(const char* name, MydevDtype dtype) {
  if (dtype == MYDEV_FLOAT64 && !have_float64()) return nullptr;
  for (const MydevKernelImpl& kernel : kernels()) {
    if (kernel.dtype == dtype && kernel.name == name) return &kernel;
  }
  return nullptr;
}

View::View(const MydevOperand& operand) {
  if (operand.dtype == MYDEV_ABSENT) return;
  offset = operand.data.offset / type_of(operand.dtype).size;
  dtype = operand.dtype;
  ndim = operand.ndim;
  std::copy_n(operand.sizes, ndim, sizes);
  std::copy_n(operand.strides, ndim, strides);
}

int64_t View::count() const {
  int64_t product = 1;
  for (int64_t dim = 0; dim < ndim; ++dim) product *= sizes[dim];
  return product;
}

Arguments& Arguments::operand(const MydevOperand& operand, const View& view) {
  const bool is_absent = operand.dtype == MYDEV_ABSENT;
  return value(is_absent ? Memory{} : operand.data.buffer->memory.get()).value(view);
}

Arguments& Arguments::real(double number, MydevDtype as) {
  return as == MYDEV_FLOAT64 ? value(number) : value(static_cast<float>(number));
}

Function Source::compile() const {
  const char* parts[] = {kPrelude, text_.c_str()};
  Code code = 0;
  const std::shared_ptr<ProgramImpl> program(
      cl.CreateProgramWithSource(context(), 2, parts, nullptr, &code), cl.ReleaseProgram);
  check(code, "clCreateProgramWithSource");
  const std::string options = std::string("-w -DT=") + type_of(type_).name +
                              " -DGROUP=" + std::to_string(kGroup) +
                              " -DMAX_DIMS=" + std::to_string(MYDEV_MAX_DIMS);
  if (cl.BuildProgram(program.get(), 0, nullptr, options.c_str(), nullptr, nullptr) != 0) {
    std::string log(1 << 16, '\0');
    cl.GetProgramBuildInfo(program.get(), devices()[0], kBuildLog, log.size(), log.data(), nullptr);
    throw Failure(MYDEV_ERROR, std::string("a kernel does not compile: ") + log.c_str());
  }
  const Function function = cl.CreateKernel(program.get(), "run", &code);
  check(code, "clCreateKernel");
  return function;
}

void Source::launch(MydevStream stream, size_t groups, const Arguments& arguments) {
  const std::lock_guard lock(mutex_);
  if (function_ == nullptr) function_ = compile();
  uint32_t index = 0;
  for (const std::string& value : arguments.values_) {
    check(cl.SetKernelArg(function_, index++, value.size(), value.data()), "clSetKernelArg");
  }
  const size_t items = groups * kGroup;
  stream->enqueue("clEnqueueNDRangeKernel", cl.EnqueueNDRangeKernel, function_, 1, nullptr, &items,
                  &kGroup);
}

}  // namespace opencl
