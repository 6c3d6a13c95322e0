"""What the toolkit's parts share about saving tensors for backward."""

import torch


def plain_saving() -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which tensors are saved as they are, out of sight of the caller's hooks."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
