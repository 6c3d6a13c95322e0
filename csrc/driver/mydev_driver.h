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
 *            the first such failure, once. After MYDEV_ERROR_PERMANENT, no more work comes.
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
#define MYDEV_ABI_MINOR 1

typedef enum {
  MYDEV_OK = 0,
  MYDEV_NOT_READY = 1, /* Not a failure: the work that was asked about is still going on. */
  MYDEV_ERROR = 2,
  MYDEV_ERROR_OUT_OF_MEMORY = 3,
  MYDEV_ERROR_INDEX = 4, /* A kernel met an index out of range. Python sees an IndexError. */
  /* From version 1.1: the devices are of no more use to this process, as after a GPU's fault. */
  MYDEV_ERROR_PERMANENT = 5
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
  MYDEV_INT32 = 8,
  /* From version 1.1. A driver of version 1.0 never sees these. */
  MYDEV_BOOL = 9, /* One byte, 0 or 1. */
  MYDEV_INT8 = 10,
  MYDEV_UINT16 = 11,
  MYDEV_UINT32 = 12,
  MYDEV_UINT64 = 13,
  MYDEV_COMPLEX32 = 14,
  MYDEV_COMPLEX64 = 15,
  MYDEV_COMPLEX128 = 16,
  MYDEV_FLOAT8_E4M3FN = 17,
  MYDEV_FLOAT8_E4M3FNUZ = 18,
  MYDEV_FLOAT8_E5M2 = 19,
  MYDEV_FLOAT8_E5M2FNUZ = 20,
  MYDEV_FLOAT8_E8M0FNU = 21
} MydevDtype;

/* A set of dtypes is an OR of these. */
#define MYDEV_DTYPE_BIT(dtype) ((uint64_t)1 << (dtype))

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
  const char* text; /* From version 1.1. It lasts as long as the process. */
} MydevScalar;

/* What a device can do. The runtime fills in the defaults, and device_info() changes those that do
 * not hold. */
typedef struct {
  uint64_t dtypes;         /* Those that a tensor on it may have. Default: all. */
  uint64_t largest_buffer; /* In bytes. Default: no limit. */
  /* An allocation starts at a multiple of this many bytes into its buffer, though a view of it may
   * start at any element. A power of two, up to 2 MiB. Default: 512. */
  uint64_t alignment;
  /* Bit i says that copy_on_device() reaches device i from this one. Other copies go through the
   * host. Default: all. */
  uint64_t peers;
  /* 1 if the device is the host's processor, so that torch's CPU kernel for an op is better than
   * several kernels of the driver. Default: 0. */
  uint64_t is_cpu;
} MydevCapabilities;

typedef struct {
  size_t size; /* Set by the runtime. */
  char name[128];
  uint64_t total_memory;          /* In bytes. */
  MydevCapabilities capabilities; /* From version 1.1; a runtime of 1.0 gives a smaller `size`. */
} MydevDeviceInfo;

/* What the runtime gives to the driver. It stays valid for the life of the process. */
typedef struct {
  size_t size;
  /* How many devices the user asks for. A driver of real hardware may offer fewer. */
  int32_t requested_devices;
  /* For drivers that simulate a host-device link: its bytes per second, or 0 for no limit. */
  double link_bandwidth;
  /* Runs body over pieces of [begin, end), of at least `grain` items, on torch's threads, and
   * returns when all are done. body must not throw. */
  void (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                       void (*body)(int64_t begin, int64_t end, void* context), void* context);
  /* From version 1.1: how many threads parallel_for has now. */
  int (*thread_count)(void);
} MydevRuntime;

typedef struct {
  size_t size; /* sizeof(MydevDriver) */
  uint32_t abi_major;
  uint32_t abi_minor;
  const char* name;

  /* ---- Required: devices ---- */

  /* Called once, before all else. Should start no thread, since the process may still fork; a
   * driver that must should make stream_create and buffer_create fail in a forked child.
   * From version 1.1, a count of 0 is no failure, and last_error() may then say why. */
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
  /* The ranges do not overlap. `to` may be on a peer of the device of `from` and the stream. */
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

  /* Looks up a kernel of mydev_kernels.h for its dtype T; NULL if there is none.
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

  /* ---- Optional, from version 1.1 ---- */

  /* Makes a buffer whose bytes are this host memory, which is aligned to 64 bytes and may be shared
   * with other processes. The runtime owns the memory, and keeps it until after buffer_destroy.
   * If NULL, a tensor can't pass to another process. */
  MydevStatus (*buffer_wrap)(MydevDevice device, void* host, size_t size, MydevBuffer* buffer);

  /* Returns 0 to decline a call, which then takes torch's own path; it is asked before each launch.
   * The operands have no `data`. It is also asked about calls that never come, so it should be
   * quick. If NULL, a kernel gets every call that mydev_kernels.h allows. */
  int (*kernel_accepts)(MydevDevice device, MydevKernel kernel, const MydevOperand* operands,
                        size_t operand_count, const MydevScalar* scalars, size_t scalar_count);

  /* How many bytes of scratch memory an accepted call needs. The operands have no `data`. Unless it
   * is 0, the launch gets one more operand at the end: uint8 [bytes], from the runtime's cache,
   * which is the kernel's until it is done. If NULL, no kernel gets any. */
  size_t (*kernel_workspace)(MydevDevice device, MydevKernel kernel, const MydevOperand* operands,
                             size_t operand_count, const MydevScalar* scalars, size_t scalar_count);

  /* Lists the names that kernel_find() knows, from index 0, and gives NULL past the last. A name
   * may repeat. The driver owns the text. If NULL, no kernel named "aten::..." is used. */
  const char* (*kernel_name)(size_t index);

  /* As event_create(), for an event that event_elapsed() will not be asked about.
   * If NULL, event_create() makes those too. */
  MydevStatus (*event_create_untimed)(MydevDevice device, MydevEvent* event);

  /* The bytes that are free now, where other processes may use the device too.
   * If NULL, all that this process does not hold counts as free. */
  MydevStatus (*memory_free)(MydevDevice device, uint64_t* bytes);
} MydevDriver;

/* The one export. The driver owns the table, which never changes. */
__attribute__((visibility("default"))) const MydevDriver* mydev_get_driver(void);

#ifdef __cplusplus
}
#endif

#endif /* MYDEV_DRIVER_H */
