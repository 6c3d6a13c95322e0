"""The contract of mydev_driver.h. A check takes on trust what the earlier ones have shown."""

from collections.abc import Callable

from torch_mydev._tools.porting.driver_check.checks import (
    copies,
    devices,
    extents,
    launches,
    leaks,
    order,
)
from torch_mydev._tools.porting.driver_check.driver import Driver

Check = Callable[[Driver], None]
# If one of these fails, what the later ones say can't be trusted.
BASIC: list[Check] = [devices.devices, copies.round_trip]
OTHERS: list[Check] = [
    *(devices.older_runtime, devices.free_memory, devices.out_of_memory),
    *(copies.separate_buffers, copies.unaligned_uploads, copies.unaligned_downloads),
    *(copies.copies_on_device, copies.fills, copies.mapping, copies.wrapping, copies.pinned_memory),
    *(extents.large_copies, extents.large_fills, extents.large_offsets, extents.buffer_ends),
    *(order.stream_order, order.stream_query, order.unrecorded_event, order.event_waits),
    *(order.event_orders_streams, order.event_orders_devices, order.untimed_events),
    *(order.order_of_fills, order.event_times, order.threads, order.sleeping, order.shutdown),
    *(leaks.buffer_leaks, leaks.pinned_leaks, leaks.stream_leaks, leaks.event_leaks),
    *(leaks.copy_leaks, leaks.launch_leaks),
    *(launches.unknown_kernel, launches.kernel_names, launches.events_after_kernels),
    *(launches.kernels_on_each_device, launches.queued_failure),
]
