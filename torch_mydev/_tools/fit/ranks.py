"""One rank stands for all. Its process groups have torch's fake backend, which moves nothing."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torch_mydev import _backend


def environment(world_size: int) -> dict[str, str]:
    """What torchrun gives the first rank."""
    sizes = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(min(world_size, 8))}
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0")
    return sizes | ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def install(device_type: str) -> None:
    if not dist.is_available():
        return
    c10d: Any = dist.distributed_c10d
    fake = torch._C._distributed_c10d.FakeProcessGroup

    def make_backend(common: Any, options: object) -> Any:
        return fake._create_internal(common.group_rank, common.group_size)

    dist.Backend.register_backend("alone", make_backend, True, ["cpu", _backend.name])
    c10d.rendezvous = _meet_nobody
    c10d._new_process_group_helper = functools.partial(_new_group, c10d._new_process_group_helper)


def _meet_nobody(
    url: str, rank: int, world_size: int, **options: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    if min(rank, world_size) < 0 and "WORLD_SIZE" not in os.environ:
        raise ValueError(f"{_backend.name}: this program has ranks; give mydev fit --world-size N")
    rank = int(os.environ["RANK"]) if rank < 0 else rank
    yield dist.HashStore(), rank, int(os.environ["WORLD_SIZE"]) if world_size < 0 else world_size


def _new_group(
    stock: Any, size: int, rank: int, ranks: Any, backend: str, *args: Any, **options: Any
) -> Any:
    """The program still sees the backend that it asked for."""
    options.pop("device_id", None)  # A group that is bound to a device is split, and this can't be.
    group, store = stock(size, rank, ranks, dist.Backend("alone"), *args, **options)
    if store is not None:
        world: Any = dist.distributed_c10d._world
        world.pg_map[group] = backend, store
    return group, store
