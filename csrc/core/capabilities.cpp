#include "core/capabilities.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "driver/mydev_kernels.h"

namespace mydev {
namespace {

using enum c10::ScalarType;

// By MydevDtype.
constexpr std::array kAbiDtypes = {Undefined,
                                   Long,
                                   Half,
                                   BFloat16,
                                   Float,
                                   Double,
                                   Byte,
                                   Short,
                                   Int,
                                   Bool,
                                   Char,
                                   UInt16,
                                   UInt32,
                                   UInt64,
                                   ComplexHalf,
                                   ComplexFloat,
                                   ComplexDouble,
                                   Float8_e4m3fn,
                                   Float8_e4m3fnuz,
                                   Float8_e5m2,
                                   Float8_e5m2fnuz,
                                   Float8_e8m0fnu};
static_assert(kAbiDtypes.size() == MYDEV_FLOAT8_E8M0FNU + 1);

// MYDEV_ABSENT if no version has it.
MydevDtype in_any_version(c10::ScalarType dtype) {
  return MydevDtype((std::ranges::find(kAbiDtypes, dtype) - kAbiDtypes.begin()) %
                    kAbiDtypes.size());
}

// A driver of version 1.0 may use a later kernel's name for something else.
bool is_in_first_version(std::string_view name, c10::ScalarType dtype) {
  static const std::set<std::string_view> kNamed = {MYDEV_SUM,
                                                    MYDEV_MEAN,
                                                    MYDEV_AMAX,
                                                    MYDEV_AMIN,
                                                    MYDEV_MATMUL,
                                                    MYDEV_LARGE_MATMUL,
                                                    MYDEV_MASKED_SCALE,
                                                    MYDEV_MAX_POOL2D,
                                                    MYDEV_CROSS_ENTROPY_FORWARD,
                                                    MYDEV_CROSS_ENTROPY_BACKWARD,
                                                    MYDEV_RMS_NORM_FORWARD,
                                                    MYDEV_RMS_NORM_BACKWARD};
  if (!c10::isFloatingType(dtype)) return name == MYDEV_COPY || name == MYDEV_RANDOM_MASK;
  if (kNamed.contains(name)) return true;
  const size_t dot = std::min(name.find('.'), name.size());
  const auto op = c10::Dispatcher::singleton().findSchema(
      {"aten::" + std::string(name.substr(0, dot)),
       std::string(name.substr(std::min(dot + 1, name.size())))});
  return op && op->hasTag(at::Tag::pointwise);
}

}  // namespace

MydevDtype abi_dtype(c10::ScalarType dtype) {
  const MydevDtype found = in_any_version(dtype);
  return found > MYDEV_INT32 && driver_table().abi_minor == 0 ? MYDEV_ABSENT : found;
}

// The bit of MYDEV_ABSENT stands for the dtypes that the ABI has no name for.
bool has_dtype(c10::DeviceIndex device, c10::ScalarType dtype) {
  const uint64_t dtypes = device_info(device).capabilities.dtypes;
  return dtypes == ~uint64_t{0} || (dtypes & MYDEV_DTYPE_BIT(in_any_version(dtype))) != 0;
}

void check_dtype(c10::DeviceIndex device, c10::ScalarType dtype) {
  if (has_dtype(device, dtype)) [[likely]]
    return;
  std::string known;
  for (const c10::ScalarType other : kAbiDtypes) {
    if (other == Undefined || !has_dtype(device, other)) continue;
    known.append(known.empty() ? "" : ", ").append(c10::getDtypeNames(other).first);
  }
  TORCH_CHECK_TYPE(false, c10::Device(kDeviceType, resolve(device)), " does not support ",
                   c10::getDtypeNames(dtype).first, "; its dtypes are ", known);
}

bool can_reach_peer(c10::DeviceIndex from, c10::DeviceIndex to) {
  return (device_info(from).capabilities.peers >> resolve(to) & 1) != 0;
}

MydevKernel find_kernel(c10::DeviceIndex device, const char* name, c10::ScalarType dtype) {
  const MydevDriver& table = driver_table();
  const MydevDtype known = abi_dtype(dtype);
  if (table.kernel_find == nullptr || known == MYDEV_ABSENT ||
      (table.abi_minor == 0 && !is_in_first_version(name, dtype))) {
    return nullptr;
  }
  return table.kernel_find(device, name, known);
}

bool driver_has_kernel(const char* name) {
  for (c10::DeviceIndex device = 0; device < device_count(); ++device) {
    for (const c10::ScalarType dtype : kAbiDtypes) {
      if (find_kernel(device, name, dtype)) return true;
    }
  }
  return false;
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  while (const char* name =
             driver_table().kernel_name ? driver_table().kernel_name(names.size()) : nullptr) {
    names.push_back(name);
  }
  return names;
}

}  // namespace mydev
