#include "drivers/opencl/program.h"

#include <map>

namespace opencl {
namespace {

static_assert(MYDEV_INT64 == 1 && MYDEV_INT32 == 8 && MYDEV_INT8 == 10);

constexpr const char* kPrelude = R"(
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

enum { ABSENT, INT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, UINT8, INT16, INT32, BOOL, INT8 };

typedef struct {
  long offset;
  int dtype, ndim;
  long strides[MAX_DIMS];
  uint sizes[MAX_DIMS];
} View;

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run
#define IN(type, name) global const type* name, View name##_view
#define OUT(type, name) global type* name, View name##_view

// How far from the first the element with this row-major number is, within the first dimensions.
long distance_in(const View* view, int ndim, long number) {
  long at = 0;
  for (int dim = ndim - 1; dim > 0; --dim) {
    if (view->sizes[dim] == 1) continue;
    const long rest = number / view->sizes[dim];
    at += (number - rest * view->sizes[dim]) * view->strides[dim];
    number = rest;
  }
  return ndim == 0 ? 0 : at + number * view->strides[0];
}

long place(const View* view, long number) {
  return view->offset + distance_in(view, view->ndim, number);
}

#define AT(name, number) name[place(&name##_view, number)]
// Declares i, the number of this work-item's element. The last group has items to spare.
#define EACH(count)                \
  const long i = get_global_id(0); \
  if (i >= count) return
// Element j of a row, where rows lie along the last dimension. TO_ROW moves the pointer to one.
#define TO_ROW(name, row) name += name##_view.offset + distance_in(&name##_view, name##_view.ndim - 1, row)
#define IN_ROW(name, j) name[(j) * name##_view.strides[name##_view.ndim - 1]]
// The group's work-items share the numbers under `count`.
#define ACROSS(j, count) for (long j = get_local_id(0); j < count; j += GROUP)

// Leaves in `value` the COMBINE(a, b) of the values of the whole work-group.
#define ACROSS_GROUP(value, COMBINE, shared)                                  \
  shared[get_local_id(0)] = value;                                            \
  barrier(CLK_LOCAL_MEM_FENCE);                                               \
  if (get_local_id(0) == 0) {                                                 \
    for (int lane = 1; lane < GROUP; ++lane) shared[0] = COMBINE(shared[0], shared[lane]); \
  }                                                                           \
  barrier(CLK_LOCAL_MEM_FENCE);                                               \
  value = shared[0];                                                          \
  barrier(CLK_LOCAL_MEM_FENCE)

// Unlike fmax and fmin, these pass a NaN on, as torch does.
#define IS_NAN(a) ((a) != (a))
#define GREATER(a, b) ((a) > (b) || IS_NAN(a) ? (a) : (b))
#define LESSER(a, b) ((a) < (b) || IS_NAN(a) ? (a) : (b))

typedef struct {
  T value, lost;
} Sum;

#if IS_FLOAT
#define SUM(a, b) ((a) + (b))
// Kahan's sum. A lane may add thousands of terms of one size, whose roundings do not cancel.
void add(Sum* sum, T term) {
  const T corrected = term - sum->lost, value = sum->value + corrected;
  sum->lost = isfinite(value) ? (value - sum->value) - corrected : 0;
  sum->value = value;
}
#else
// Only unsigned integers may overflow.
#define SUM(a, b) ((T)((ulong)(a) + (ulong)(b)))
void add(Sum* sum, T term) {
  sum->value = SUM(sum->value, term);
}
#endif

float from_bfloat16(ushort bits) {
  return as_float((uint)bits << 16);
}

// To the nearest, and ties to even.
ushort to_bfloat16(float value) {
  return isnan(value) ? 0x7FC0 : (as_uint(value) + 0x7FFF + (as_uint(value) >> 16 & 1)) >> 16;
}
)";

// By MydevDtype.
constexpr const char* kTypeNames[] = {"",      "long",  "ushort", "ushort", "float", "double",
                                      "uchar", "short", "int",    "uchar",  "char"};

Function compile(const std::string& source, MydevDtype type) {
  const char* parts[] = {kPrelude, source.c_str()};
  Code code = 0;
  const std::shared_ptr<ProgramImpl> program(
      cl.CreateProgramWithSource(context(), 2, parts, nullptr, &code), cl.ReleaseProgram);
  check(code, "clCreateProgramWithSource");
  const std::string options =
      std::string("-cl-std=CL1.2 -w -D T=") + kTypeNames[type] +
      " -D DTYPE=" + std::to_string(type) +
      " -D IS_FLOAT=" + std::to_string(type == MYDEV_FLOAT32 || type == MYDEV_FLOAT64) +
      " -D GROUP=" + std::to_string(kGroup) + " -D MAX_DIMS=" + std::to_string(MYDEV_MAX_DIMS) +
      (features().exact_division ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
  if (cl.BuildProgram(program.get(), 0, nullptr, options.c_str(), nullptr, nullptr) != 0) {
    std::string log(1 << 16, '\0');
    cl.GetProgramBuildInfo(program.get(), devices()[0], kBuildLog, log.size(), log.data(), nullptr);
    throw Failure(MYDEV_ERROR, std::string("a kernel does not compile: ") + log.c_str());
  }
  const Function function = cl.CreateKernel(program.get(), "run", &code);
  check(code, "clCreateKernel");
  return function;
}

}  // namespace

void launch(MydevStream stream, const std::string& source, MydevDtype type, int64_t groups,
            const std::vector<Argument>& arguments) {
  static std::mutex mutex;  // A cl_kernel holds its arguments, so one thread launches at a time.
  static auto& compiled = *new std::map<MydevDtype, std::map<std::string, Function>>;
  const std::lock_guard lock(mutex);
  Function& function = compiled[type][source];
  if (function == nullptr) function = compile(source, type);

  size_t index = 0, total = 0;
  const auto set = [&](size_t size, const void* value) {
    if ((total += size) > kArgumentBytes)
      throw Failure(MYDEV_ERROR, "a kernel has too many arguments");
    check(cl.SetKernelArg(function, index++, size, value), "clSetKernelArg");
  };
  std::vector<MydevBuffer> buffers;
  for (const Argument& argument : arguments) {
    if (argument.is_operand)
      set(sizeof(Memory), argument.buffer ? &argument.buffer->memory : nullptr);
    if (argument.buffer != nullptr) buffers.push_back(argument.buffer);
    set(argument.bytes.size(), argument.bytes.data());
  }
  const size_t items = groups * kGroup;
  stream->enqueue("clEnqueueNDRangeKernel", buffers, cl.EnqueueNDRangeKernel, function, 1, nullptr,
                  &items, &kGroup);
}

}  // namespace opencl
