"""What attention keeps for backward on an A100, and what its efficient kernel refuses."""

import pytest
import torch
import torch.nn.functional as F

LENGTH, HEADS = 640, 2
SCORES = HEADS * LENGTH * LENGTH


def randn(heads=HEADS, size=8, dtype=torch.float32):
    return torch.randn(1, heads, LENGTH, size, dtype=dtype, device="cuda", requires_grad=True)


def growth(*tensors, **options):
    """The bytes that a call keeps, and the most that it and its backward have at a time."""
    for _ in range(2):  # The first round takes cuBLAS's workspaces.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        out = F.scaled_dot_product_attention(*tensors, **options)
        kept = torch.cuda.memory_allocated() - before
        torch.autograd.grad(out, tensors, torch.ones_like(out))
        del out
    return kept, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
def test_fused_attention_never_holds_the_scores(dtype):
    query, key = randn(dtype=dtype), randn(dtype=dtype)
    for value, dropout in ((key, 0.0), (key, 0.1), (randn(size=16, dtype=dtype), 0.0)):
        assert growth(query, key, value, dropout_p=dropout)[1] < SCORES


def test_float64_and_float32_with_shared_keys_keep_the_scores():
    assert growth(*[randn(dtype=torch.float64)] * 3)[0] >= 8 * SCORES
    assert growth(randn(), *[randn(heads=1)] * 2, enable_gqa=True)[0] >= 4 * SCORES


def test_a_float32_mask_does_not_go_with_halves():
    x = randn(dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="invalid dtype for bias"):
        F.scaled_dot_product_attention(x, x, x, torch.zeros(LENGTH, LENGTH, device="cuda"))
