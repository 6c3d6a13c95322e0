"""All that the tests expect differently from one release of torch to another."""

import io
import pickle

import torch

# Names that torch.cuda got after 2.13.
LATER_CUDA_NAMES = {
    *("export_dot", "export_graph_data", "graph_annotations"),
    *("HostMemPool", "LocalizedAllocator", "execute_on_streams"),
}

# torch.cuda makes these of functions in one release, and of classes in another.
CONTEXT_MANAGERS = {"use_mem_pool"}


# From 2.14, Inductor takes a checkpoint's generator only if it is CUDA's or XPU's.
COMPILES_RANDOM_CHECKPOINTS = torch.__version__ < (2, 14)

# 2.16 has none.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")

SPLITS_NEED_A_DEVICE = torch.__version__ < (2, 15)


def loads_old_format_weights_only():
    """2.16 refuses to, on every device."""
    file = io.BytesIO()
    torch.save(torch.ones(1), file, _use_new_zipfile_serialization=False)
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
