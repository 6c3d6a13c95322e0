"""Prints an all-reduce's time on the device / on CPU tensors. Start it with torchrun."""

import statistics
import sys
import time

import torch
import torch.distributed as dist

import torch_mydev  # noqa: F401

MIB, ROUNDS, TARGET = 64, 40, 1.1


def seconds(tensor: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    dist.all_reduce(tensor)
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def main() -> int:
    dist.init_process_group()
    tensors = [torch.zeros(MIB << 18, device=device) for device in ("mydev", "cpu")]
    rounds = [[seconds(tensor) for tensor in tensors] for _ in range(ROUNDS)]
    device, cpu = map(statistics.median, zip(*rounds, strict=True))
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        print(f"all-reduce, {MIB} MiB: mydev {device * 1e3:.1f} ms, CPU {cpu * 1e3:.1f} ms")
        print(f"ratio {device / cpu:.2f}, target {TARGET}")
    return int(is_first and device / cpu > TARGET)


if __name__ == "__main__":
    sys.exit(main())
