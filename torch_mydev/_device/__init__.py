"""torch offers this module under the device's name. It follows `torch.cuda`."""

# ruff: noqa: F401

import sys as _sys

from torch import AcceleratorError, OutOfMemoryError

from torch_mydev import _C, _backend
from torch_mydev._device import _legacy_types, amp, graphs, memory, random, streams
from torch_mydev._device._devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_mydev._device._graphed_callables import make_graphed_callables
from torch_mydev._device.amp import get_amp_supported_dtype, is_bf16_supported, is_tf32_supported
from torch_mydev._device.graphs import Graph, graph, graph_pool_handle, is_current_stream_capturing
from torch_mydev._device.memory import (
    MemPool,
    caching_allocator_alloc,
    caching_allocator_delete,
    device_memory_used,
    empty_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_host_memory_stats,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_host_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
    use_mem_pool,
)
from torch_mydev._device.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_mydev._device.streams import (
    Event,
    Stream,
    StreamContext,
    _sleep,
    current_stream,
    default_stream,
    execute_on_streams,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
)

globals().update(_legacy_types.make_all(_backend.name))
has_half = True
default_generators = tuple(map(_C.default_generator, range(device_count())))

__all__ = sorted(name for name in globals() if name[0].isalpha())

# torch looks these up. Without the first, checkpoint() would not replay random numbers.
_initialized = True
_is_in_bad_fork = _C.in_bad_fork
_get_generator = random._generator

# So that `from torch.mydev.amp import ...` finds these modules, and does not load them again.
for _module in (amp, graphs, memory, random, streams):
    _sys.modules[f"torch.{_backend.name}.{_module.__name__.rpartition('.')[2]}"] = _module
