"""What the backends' ops do alike with their arguments."""

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda.kernels.attention.formula import Problem
from torch_mydev._tools.as_cuda.kernels.host import require

HALVES = (torch.float16, torch.bfloat16)


def heads_first(tensor: Tensor) -> Tensor:
    """From ([batch,] length, heads, size)."""
    return (tensor[None] if tensor.dim() == 3 else tensor).transpose(1, 2)


def new_seed(like: Tensor, dropout: float, shape: tuple[int, ...] = ()) -> Tensor:
    """The device's generator draws it, so seeding, checkpoints and graphs all cover the mask."""
    seed = like.new_empty(shape, dtype=torch.int64)
    return seed.random_() if dropout else seed


def for_each_head(problem: Problem) -> list[int]:
    """The bytes of the gradients that keys and values get for each head of their group."""
    group = problem.query.size(1) // problem.key.size(1)
    return [x.nbytes * group for x in (problem.key, problem.value) if group > 1]


def check(problem: Problem, wants_debug_mask: bool = False) -> None:
    if wants_debug_mask:
        raise NotImplementedError("mydev: attention's return_debug_mask needs a real GPU")
    query, key, value = problem[:3]
    require(query.dtype == key.dtype == value.dtype, "query and key must have the same dtype")
    require(query.dim() == key.dim() == value.dim() == 4, "query, key and value must be 4D")
    require(
        query.size(3) == key.size(3)
        and key.size(0) == value.size(0)
        and key.size(2) == value.size(2)
        and (query.size(0) == key.size(0) or problem.pages is not None),
        "query, key and value have shapes that do not fit each other",
    )
    require(
        query.size(1) % key.size(1) == query.size(1) % value.size(1) == 0,
        "Number of heads in key/value must divide number of heads in query",
    )
    for name, starts in (("q", problem.query_starts), ("k", problem.key_starts)):
        if starts is not None:
            require(starts.dtype == torch.int32, f"cu_seqlens_{name} must have dtype int32")
