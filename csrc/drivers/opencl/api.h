// The part of OpenCL 1.2 that this driver uses. It is looked up when the driver starts, so building
// needs neither OpenCL's headers nor its library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

#include "driver/mydev_driver.h"

namespace opencl {

using Platform = struct PlatformImpl*;
using Device = struct DeviceImpl*;
using Context = struct ContextImpl*;
using Queue = struct QueueImpl*;
using Memory = struct MemoryImpl*;
using Program = struct ProgramImpl*;
using Function = struct FunctionImpl*;  // A cl_kernel.
using RawEvent = struct EventImpl*;
using Code = int32_t;

constexpr uint64_t kGpu = 1 << 2, kAnyDevice = 0xFFFFFFFF;
constexpr uint64_t kReadWrite = 1 << 0, kProfiling = 1 << 1, kRoundsDivision = 1 << 7;
constexpr uint32_t kPlatformName = 0x0902, kLargestGroup = 0x1004, kLargestBuffer = 0x1010,
                   kFloatConfig = 0x101B, kGlobalMemorySize = 0x101F, kIsLittleEndian = 0x1026,
                   kDeviceName = 0x102B, kProfile = 0x102E, kVersion = 0x102F, kExtensions = 0x1030,
                   kPlatform = 0x1031, kContextPlatform = 0x1084, kBuildLog = 0x1183,
                   kExecutionStatus = 0x11D3, kEndTime = 0x1283;
constexpr Code kComplete = 0;

// Each command ends with the events that it waits for, and the one that it gives.
#define OPENCL_EVENTS uint32_t, const RawEvent*, RawEvent*
#define OPENCL_FUNCTIONS(_)                                                                        \
  _(Code, GetPlatformIDs, uint32_t, Platform*, uint32_t*)                                          \
  _(Code, GetPlatformInfo, Platform, uint32_t, size_t, void*, size_t*)                             \
  _(Code, GetDeviceIDs, Platform, uint64_t, uint32_t, Device*, uint32_t*)                          \
  _(Code, GetDeviceInfo, Device, uint32_t, size_t, void*, size_t*)                                 \
  _(Context, CreateContext, const intptr_t*, uint32_t, const Device*, void*, void*, Code*)         \
  _(Queue, CreateCommandQueue, Context, Device, uint64_t, Code*)                                   \
  _(Code, ReleaseCommandQueue, Queue)                                                              \
  _(Code, Flush, Queue)                                                                            \
  _(Memory, CreateBuffer, Context, uint64_t, size_t, const void*, Code*)                           \
  _(Code, ReleaseMemObject, Memory)                                                                \
  _(Program, CreateProgramWithSource, Context, uint32_t, const char**, const size_t*, Code*)       \
  _(Code, BuildProgram, Program, uint32_t, const Device*, const char*, void*, void*)               \
  _(Code, GetProgramBuildInfo, Program, Device, uint32_t, size_t, void*, size_t*)                  \
  _(Code, ReleaseProgram, Program)                                                                 \
  _(Function, CreateKernel, Program, const char*, Code*)                                           \
  _(Code, SetKernelArg, Function, uint32_t, size_t, const void*)                                   \
  _(Code, WaitForEvents, uint32_t, const RawEvent*)                                                \
  _(Code, GetEventInfo, RawEvent, uint32_t, size_t, void*, size_t*)                                \
  _(Code, GetEventProfilingInfo, RawEvent, uint32_t, size_t, void*, size_t*)                       \
  _(Code, ReleaseEvent, RawEvent)                                                                  \
  _(Code, EnqueueReadBuffer, Queue, Memory, uint32_t, size_t, size_t, void*, OPENCL_EVENTS)        \
  _(Code, EnqueueWriteBuffer, Queue, Memory, uint32_t, size_t, size_t, const void*, OPENCL_EVENTS) \
  _(Code, EnqueueCopyBuffer, Queue, Memory, Memory, size_t, size_t, size_t, OPENCL_EVENTS)         \
  _(Code, EnqueueFillBuffer, Queue, Memory, const void*, size_t, size_t, size_t, OPENCL_EVENTS)    \
  _(Code, EnqueueNDRangeKernel, Queue, Function, uint32_t, const size_t*, const size_t*,           \
    const size_t*, OPENCL_EVENTS)                                                                  \
  _(Code, EnqueueMarkerWithWaitList, Queue, OPENCL_EVENTS)                                         \
  _(Code, EnqueueBarrierWithWaitList, Queue, OPENCL_EVENTS)

// cl.Flush is clFlush.
struct Api {
#define OPENCL_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__);
  OPENCL_FUNCTIONS(OPENCL_DECLARE)
#undef OPENCL_DECLARE
};
inline Api cl;

// Inside the driver an error is an exception. driver.cpp turns it into a status at the ABI.
struct Failure : std::runtime_error {
  Failure(MydevStatus status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  MydevStatus status;
};

// Fills `cl`. Returns false if OpenCL is not installed.
bool load_api();

// Throws unless the code is success.
void check(Code code, const char* function);

using Event = std::shared_ptr<EventImpl>;

}  // namespace opencl
