#include "driver/loader.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace mydev {
namespace {

std::string missing_slots(const MydevDriver& table) {
  std::string missing;
#define REQUIRE(slot) \
  if (table.slot == nullptr) missing += missing.empty() ? #slot : ", " #slot
  REQUIRE(name);
  REQUIRE(init);
  REQUIRE(last_error);
  REQUIRE(device_info);
  REQUIRE(buffer_create);
  REQUIRE(buffer_destroy);
  REQUIRE(copy_to_device);
  REQUIRE(copy_to_host);
  REQUIRE(copy_on_device);
  REQUIRE(stream_create);
  REQUIRE(stream_destroy);
  REQUIRE(stream_query);
  REQUIRE(stream_synchronize);
  REQUIRE(stream_wait_event);
  REQUIRE(event_create);
  REQUIRE(event_destroy);
  REQUIRE(event_record);
  REQUIRE(event_query);
  REQUIRE(event_synchronize);
  REQUIRE(event_elapsed);
  if (table.pinned_create || table.pinned_destroy) {
    REQUIRE(pinned_create);
    REQUIRE(pinned_destroy);
  }
  if (table.kernel_find || table.kernel_launch) {
    REQUIRE(kernel_find);
    REQUIRE(kernel_launch);
  }
#undef REQUIRE
  return missing;
}

std::string version(uint32_t major, uint32_t minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace

MydevDriver load_driver(const std::string& path) {
  const auto fault = [&](const std::string& cause) {
    return std::runtime_error("the driver " + path + " " + cause);
  };

  // The library stays open for good: its buffers and threads last as long as the process.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw fault(std::string("can't be loaded: ") + dlerror());
  auto entry = reinterpret_cast<decltype(&mydev_get_driver)>(dlsym(library, "mydev_get_driver"));
  if (entry == nullptr) throw fault("does not export mydev_get_driver(); is it a mydev driver?");
  const MydevDriver* exported = entry();
  if (exported == nullptr) throw fault("returned NULL from mydev_get_driver()");
  if (exported->abi_major != MYDEV_ABI_MAJOR) {
    throw fault("has ABI version " + version(exported->abi_major, exported->abi_minor) +
                ", but this runtime has " + version(MYDEV_ABI_MAJOR, MYDEV_ABI_MINOR) +
                "; rebuild it against this package's mydev_driver.h");
  }
  if (exported->size < offsetof(MydevDriver, buffer_map)) {
    throw fault("gives its table's size as " + std::to_string(exported->size) +
                " bytes, too few for the required slots; set it to sizeof(MydevDriver)");
  }

  MydevDriver table{};
  std::memcpy(&table, exported, std::min(exported->size, sizeof(table)));
  if (const std::string missing = missing_slots(table); !missing.empty()) {
    throw fault("leaves required slots NULL: " + missing);
  }
  return table;
}

}  // namespace mydev
