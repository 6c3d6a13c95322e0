#include "drivers/opencl/platform.h"

#include <pthread.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace opencl {
namespace {

Context opened = nullptr;
std::vector<Device> opened_devices;
Features shared_features;
bool forked = false;

template <class Handle>
std::string text_of(Code (*query)(Handle, uint32_t, size_t, void*, size_t*), Handle handle,
                    uint32_t what) {
  size_t size = 0;
  check(query(handle, what, 0, nullptr, &size), "asking for a text's size");
  std::string text(size, '\0');
  check(query(handle, what, size, text.data(), nullptr), "asking for a text");
  return text.c_str();
}

template <class Value>
Value info_of(Device device, uint32_t what) {
  Value value{};
  check(cl.GetDeviceInfo(device, what, sizeof(value), &value, nullptr), "clGetDeviceInfo");
  return value;
}

// Only the full profile promises a compiler and 64-bit integers.
bool is_usable(Device device) {
  return text_of(cl.GetDeviceInfo, device, kVersion) >= "OpenCL 1.2" &&
         text_of(cl.GetDeviceInfo, device, kProfile) == "FULL_PROFILE" &&
         info_of<uint32_t>(device, kIsLittleEndian) &&
         info_of<size_t>(device, kLargestGroup) >= kGroup;
}

// " Portable Computing" becomes "portablecomputing".
std::string normalized(const std::string& text) {
  std::string letters;
  for (const unsigned char c : text) {
    if (std::isalnum(c)) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

std::vector<Device> devices_of(Platform platform, uint64_t kind) {
  uint32_t count = 0;
  if (cl.GetDeviceIDs(platform, kind, 0, nullptr, &count) != 0) return {};
  std::vector<Device> found(count);
  check(cl.GetDeviceIDs(platform, kind, count, found.data(), nullptr), "clGetDeviceIDs");
  std::erase_if(found, [](Device device) { return !is_usable(device); });
  return found;
}

// GPUs before other devices, on the first platform whose name fits the setting.
std::vector<Device> choose_devices() {
  uint32_t count = 0;
  if (cl.GetPlatformIDs(0, nullptr, &count) != 0) count = 0;
  std::vector<Platform> platforms(count);
  if (count != 0) check(cl.GetPlatformIDs(count, platforms.data(), nullptr), "clGetPlatformIDs");

  const char* setting = std::getenv("MYDEV_OPENCL_PLATFORM");
  const std::string wanted = normalized(setting ? setting : "");
  std::string names;
  for (const uint64_t kind : {kGpu, kAnyDevice}) {
    for (const Platform platform : platforms) {
      const std::string name = text_of(cl.GetPlatformInfo, platform, kPlatformName);
      const std::vector<Device> found = devices_of(platform, kind);
      if (found.empty()) continue;
      if (normalized(name).find(wanted) != std::string::npos) return found;
      if (kind == kAnyDevice) names += (names.empty() ? "" : ", ") + name;
    }
  }
  if (names.empty()) return {};
  throw Failure(MYDEV_ERROR, std::string("MYDEV_OPENCL_PLATFORM=\"") + setting +
                                 "\" is part of no platform's name; there are: " + names);
}

}  // namespace

int open_devices(int most) {
  if (load_api()) opened_devices = choose_devices();
  if (opened_devices.empty()) return 0;
  opened_devices.resize(std::min<size_t>(opened_devices.size(), most));
  for (const Device device : opened_devices) {
    const std::string extensions = text_of(cl.GetDeviceInfo, device, kExtensions);
    shared_features.float64 &= extensions.find("cl_khr_fp64") != std::string::npos;
    shared_features.int64_atomics &=
        extensions.find("cl_khr_int64_base_atomics") != std::string::npos;
    shared_features.exact_division &=
        (info_of<uint64_t>(device, kFloatConfig) & kRoundsDivision) != 0;
  }
  const intptr_t properties[] = {kContextPlatform, info_of<intptr_t>(opened_devices[0], kPlatform),
                                 0};
  Code code = 0;
  opened = cl.CreateContext(properties, opened_devices.size(), opened_devices.data(), nullptr,
                            nullptr, &code);
  check(code, "clCreateContext");
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return opened_devices.size();
}

Context context() {
  if (forked) {
    throw Failure(MYDEV_ERROR, "OpenCL does not survive a fork; use the 'spawn' start method");
  }
  return opened;
}

const std::vector<Device>& devices() {
  return opened_devices;
}

const Features& features() {
  return shared_features;
}

std::string name_of(Device device) {
  return text_of(cl.GetDeviceInfo, device, kDeviceName);
}

uint64_t memory_of(Device device) {
  return info_of<uint64_t>(device, kGlobalMemorySize);
}

uint64_t largest_buffer_of(Device device) {
  return info_of<uint64_t>(device, kLargestBuffer);
}

}  // namespace opencl
