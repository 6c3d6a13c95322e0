/* The driver ABI: everything that the backend needs from a device.
 *
 * A driver is a shared library that exports mydev_get_driver(). It includes this header, and no
 * header of torch.
 *
 * Versions.  Structs start with their size and only grow at the end, which raises the minor
 *            version. The runtime treats slots past a driver's `size` as NULL. Any other change
 *            raises the major version, and the runtime refuses a driver of another major version.
 * Threads.   Every slot may be called from any thread, also at the same time.
 * Order.     A slot that takes a stream queues work and may return before it is done. Work on one
 *            stream runs in order; only events order two streams.
 * Errors.    A slot that fails returns a status and leaves a message for last_error(). Queued work
 *            that fails does not stop its stream: stream_query() or stream_synchronize() reports
 *            the first such failure, once.
 * Ownership. Arrays and strings that are passed in are borrowed for the call only.
 */
#ifndef MYDEV_DRIVER_H
#define MYDEV_DRIVER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MYDEV_ABI_MAJOR 1
#define MYDEV_ABI_MINOR 0

typedef enum {
  MYDEV_OK = 0,
  MYDEV_NOT_READY = 1, /* Not a failure: the work that was asked about is still going on. */
  MYDEV_ERROR = 2,
  MYDEV_ERROR_OUT_OF_MEMORY = 3,
  MYDEV_ERROR_INDEX = 4 /* A kernel met an index out of range. Python sees an IndexError. */
} MydevStatus;

typedef enum {
  MYDEV_ABSENT = 0, /* Marks an optional operand that is not there. */
  MYDEV_INT64 = 1,
  MYDEV_FLOAT16 = 2,
  MYDEV_BFLOAT16 = 3,
  MYDEV_FLOAT32 = 4,
  MYDEV_FLOAT64 = 5,
  MYDEV_UINT8 = 6,
  MYDEV_INT16 = 7,
  MYDEV_INT32 = 8
} MydevDtype;

/* Handles mean something to the driver alone. */
typedef int32_t MydevDevice;
typedef struct MydevBufferImpl* MydevBuffer;
typedef struct MydevStreamImpl* MydevStream;
typedef struct MydevEventImpl* MydevEvent;
typedef const struct MydevKernelImpl* MydevKernel;

/* A place in device memory. It is not an address, since some devices have none to give. */
typedef struct {
  MydevBuffer buffer;
  size_t offset; /* In bytes. */
} MydevPtr;

#define MYDEV_MAX_DIMS 8

/* A tensor, as a kernel sees it. */
typedef struct {
  MydevPtr data; /* The first element. */
  MydevDtype dtype;
  int32_t ndim; /* From 0 to MYDEV_MAX_DIMS. */
  const int64_t* sizes;
  const int64_t* strides; /* In elements; never negative. */
} MydevOperand;

/* mydev_kernels.h says which member each kernel reads. */
typedef union {
  int64_t integer;
  double real;
} MydevScalar;

typedef struct {
  size_t size; /* Set by the runtime. */
  char name[128];
  uint64_t total_memory; /* In bytes. */
} MydevDeviceInfo;

/* What the runtime lends to the driver. It stays valid for the life of the process. */
typedef struct {
  size_t size;
  /* How many devices the user asks for. A driver of real hardware may offer fewer. */
  int32_t requested_devices;
  /* For drivers that simulate a host-device link: its bytes a second, or 0 for no limit. */
  double link_bandwidth;
  /* Runs body over pieces of [begin, end), of at least `grain` items, on torch's threads, and
   * returns when all are done. body must not throw. */
  void (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                       void (*body)(int64_t begin, int64_t end, void* context), void* context);
} MydevRuntime;

typedef struct {
  size_t size; /* sizeof(MydevDriver) */
  uint32_t abi_major;
  uint32_t abi_minor;
  const char* name;

  /* ---- Required: devices ---- */

  /* Called once, before all else. Should start no thread, since the process may still fork; a
   * driver that must should make stream_create and buffer_create fail in a forked child. */
  MydevStatus (*init)(const MydevRuntime* runtime, int32_t* device_count);
  /* The message of this thread's last failure. The driver owns it, until the next failure. */
  const char* (*last_error)(void);
  MydevStatus (*device_info)(MydevDevice device, MydevDeviceInfo* info);

  /* ---- Required: memory ---- */

  /* The runtime caches, so it asks seldom, and for multiples of 2 MiB. */
  MydevStatus (*buffer_create)(MydevDevice device, size_t size, MydevBuffer* buffer);
  /* No queued work uses the buffer any more. */
  void (*buffer_destroy)(MydevBuffer buffer);

  /* ---- Required: copies. The runtime keeps both ends alive until the copy is done. ---- */

  MydevStatus (*copy_to_device)(MydevStream stream, MydevPtr to, const void* from, size_t size);
  MydevStatus (*copy_to_host)(MydevStream stream, void* to, MydevPtr from, size_t size);
  /* The ranges do not overlap. `to` may be on another device than `from` and the stream. */
  MydevStatus (*copy_on_device)(MydevStream stream, MydevPtr to, MydevPtr from, size_t size);

  /* ---- Required: streams ---- */

  /* priority is a hint: 0 is normal, -1 is high. */
  MydevStatus (*stream_create)(MydevDevice device, int32_t priority, MydevStream* stream);
  /* The stream has no work left. */
  void (*stream_destroy)(MydevStream stream);
  /* MYDEV_OK if all work queued so far is done, else MYDEV_NOT_READY. */
  MydevStatus (*stream_query)(MydevStream stream);
  /* Waits for all work queued so far. After about timeout_ms it may give up with MYDEV_NOT_READY,
   * which lets the user press Ctrl-C; the runtime then calls again. */
  MydevStatus (*stream_synchronize)(MydevStream stream, uint32_t timeout_ms);
  /* Later work on the stream waits for the event's latest record, made on any device. */
  MydevStatus (*stream_wait_event)(MydevStream stream, MydevEvent event);

  /* ---- Required: events. One that was never recorded counts as done. ---- */

  MydevStatus (*event_create)(MydevDevice device, MydevEvent* event);
  /* The event may still be pending, and streams may still be waiting for it. */
  void (*event_destroy)(MydevEvent event);
  MydevStatus (*event_record)(MydevEvent event, MydevStream stream);
  /* As their stream twins, but these two leave the failures of queued work unreported. */
  MydevStatus (*event_query)(MydevEvent event);
  MydevStatus (*event_synchronize)(MydevEvent event, uint32_t timeout_ms);
  /* Both events were recorded, on one device, and are done. */
  MydevStatus (*event_elapsed)(MydevEvent start, MydevEvent end, double* milliseconds);

  /* ---- Optional ---- */

  /* Gives a host address for the whole buffer, aligned to 64 bytes or more, coherent with finished
   * work and valid until the buffer is destroyed.
   * If NULL, the runtime copies the operands of CPU kernels through host memory. */
  MydevStatus (*buffer_map)(MydevBuffer buffer, void** host);

  /* Host memory that the device can copy from and to quickly. Set both or neither.
   * If NULL, pinned tensors live in ordinary host memory. */
  MydevStatus (*pinned_create)(size_t size, void** host);
  void (*pinned_destroy)(void* host, size_t size);

  /* Writes `count` copies of a pattern of 1, 2, 4, 8 or 16 bytes, at a multiple of that size.
   * If NULL, torch's CPU kernel fills. */
  MydevStatus (*fill)(MydevStream stream, MydevPtr to, const void* pattern, size_t pattern_size,
                      size_t count);

  /* Looks up a kernel of mydev_kernels.h for the dtype of its first operand; NULL if there is none.
   * It is asked often, and for hundreds of names at the start, so it should not compile.
   * Set both or neither. If NULL, or for a missing kernel, the op takes torch's own path. */
  MydevKernel (*kernel_find)(MydevDevice device, const char* name, MydevDtype dtype);
  MydevStatus (*kernel_launch)(MydevStream stream, MydevKernel kernel, const MydevOperand* operands,
                               size_t operand_count, const MydevScalar* scalars,
                               size_t scalar_count);

  /* Keeps the stream busy for this long. If NULL, torch.mydev._sleep raises. */
  MydevStatus (*sleep)(MydevStream stream, uint64_t nanoseconds);

  /* Called as the process exits. Drops queued work, and returns when none is running.
   * If NULL, the process exits with no notice to the driver. */
  void (*shutdown)(void);
} MydevDriver;

/* The one export. The driver owns the table, which never changes. */
__attribute__((visibility("default"))) const MydevDriver* mydev_get_driver(void);

#ifdef __cplusplus
}
#endif

#endif /* MYDEV_DRIVER_H */
