"""Tells torch.distributed that Gloo serves the device. The collectives are in csrc/distributed."""

import functools
from typing import Any

import torch.distributed as dist


def _copy_options(options: Any, memo: object) -> Any:
    copy = type(options)()
    for name in ("_devices", "_threads", "_timeout", "global_ranks_in_group", "group_name"):
        setattr(copy, name, getattr(options, name))
    return copy


def register(device_type: str) -> None:
    if not dist.is_available():
        return
    dist.Backend.default_device_backend_map[device_type] = dist.Backend.GLOO
    for backend in (dist.Backend.GLOO, "fake"):
        dist.Backend.backend_capability[backend].append(device_type)

    # With a device_id, torch makes subgroups as for NCCL: it copies their options, and has the
    # ranks that are left out take part. With Gloo those have nothing to do.
    gloo: Any = dist.ProcessGroupGloo
    gloo._Options.__deepcopy__ = _copy_options
    gloo.perform_nocolor_split = lambda self, device: None

    # With no backend named, torch makes a group for the accelerator alone. Activating the device
    # would then break the collectives of CPU tensors, which worked before.
    stock = dist.BackendConfig.__init__

    @functools.wraps(stock)
    def with_cpu(self: dist.BackendConfig, backend: dist.Backend) -> None:
        stock(self, backend)
        if backend == dist.Backend.UNDEFINED:
            self.device_backend_map.setdefault("cpu", dist.Backend(dist.Backend.GLOO))

    dist.BackendConfig.__init__ = with_cpu  # type: ignore[method-assign]
