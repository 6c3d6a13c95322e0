/* Slots of a device with limits, for a CHANGE to put in. Each leans on the host driver's. */

static inline MydevStatus narrow_device(MydevDevice device, MydevDeviceInfo* info) {
  const MydevStatus status = host.device_info(device, info);
  info->capabilities.dtypes &=
      ~(MYDEV_DTYPE_BIT(MYDEV_FLOAT64) | MYDEV_DTYPE_BIT(MYDEV_COMPLEX128) |
        MYDEV_DTYPE_BIT(MYDEV_INT8) | MYDEV_DTYPE_BIT(MYDEV_FLOAT8_E5M2));
  info->capabilities.largest_buffer = 9 << 20;
  info->capabilities.alignment = 4096;
  info->capabilities.peers = device == 0 ? 0 : 1;
  return status;
}

static inline MydevStatus small_buffer(MydevDevice device, size_t size, MydevBuffer* buffer) {
  if (size > 9 << 20) abort();
  return host.buffer_create(device, size, buffer);
}

static inline MydevStatus five_bytes_free(MydevDevice device, uint64_t* bytes) {
  (void)device;
  *bytes = 5;
  return MYDEV_OK;
}

static inline MydevStatus no_timed_event(MydevDevice device, MydevEvent* event) {
  (void)device, (void)event;
  return MYDEV_ERROR;
}

static inline MydevStatus sleep_for_good(MydevStream stream, uint64_t nanoseconds) {
  (void)stream, (void)nanoseconds;
  return MYDEV_ERROR_PERMANENT;
}

static inline MydevStatus no_device(const MydevRuntime* runtime, int32_t* count) {
  (void)runtime;
  *count = 0;
  return MYDEV_OK;
}

static inline size_t megabyte_of_workspace(MydevDevice device, MydevKernel kernel,
                                           const MydevOperand* operands, size_t count,
                                           const MydevScalar* scalars, size_t scalar_count) {
  (void)device, (void)kernel, (void)operands, (void)count, (void)scalars, (void)scalar_count;
  return 1 << 20;
}

static inline MydevStatus wipe_workspace(MydevStream stream, MydevKernel kernel,
                                         const MydevOperand* operands, size_t count,
                                         const MydevScalar* scalars, size_t scalar_count) {
  const MydevOperand last = operands[count - 1];
  if (last.dtype != MYDEV_UINT8 || last.sizes[0] != 1 << 20) abort();
  host.fill(stream, last.data, "x", 1, 1 << 20);
  return host.kernel_launch(stream, kernel, operands, count - 1, scalars, scalar_count);
}
