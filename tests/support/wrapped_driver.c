/* The host driver with one CHANGE to its table. It also shows that the ABI's header is C99. */

#include <dlfcn.h>

#include "driver/mydev_driver.h"
#include "faults.h"
#include "limits.h"

static MydevDriver table;

const MydevDriver* mydev_get_driver(void) {
  const MydevDriver* (*get_host_driver)(void);
  *(void**)&get_host_driver = dlsym(dlopen(HOST_DRIVER, RTLD_NOW), "mydev_get_driver");
  table = host = *get_host_driver();
  CHANGE;
  return &table;
}
