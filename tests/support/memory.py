import gc

import torch


def peak_bytes(work):
    """How much more device memory `work` holds at its peak than was held before."""
    gc.collect()
    torch.mydev.synchronize()
    torch.mydev.empty_cache()
    torch.mydev.reset_peak_memory_stats()
    before = torch.mydev.memory_stats()["requested_bytes.all.current"]
    work()
    return torch.mydev.memory_stats()["requested_bytes.all.peak"] - before
