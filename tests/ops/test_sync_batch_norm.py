"""The pieces of SyncBatchNorm, put together over uneven shares, are batch norm of the whole."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 2, 4)])
def test_pieces_give_batch_norm_and_its_gradients(shape, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    x, grad = (torch.randn(shape) * 2 + 1).to(dtype), torch.randn(shape).to(dtype)
    weight, bias = torch.randn(2, 3, dtype=wide)
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    running = torch.zeros(3).double(), torch.ones(3).double()
    y = F.batch_norm(leaves[0], *running, *leaves[1:], training=True)
    dx, dw, db = torch.autograd.grad(y, leaves, grad.double())

    x, grad, weight, bias = (tensor.to("mydev") for tensor in (x, grad, weight, bias))
    kept = torch.zeros_like(weight), torch.ones_like(weight)
    shares = x.split([2, 5])
    stats = map(torch.stack, zip(*(torch.batch_norm_stats(s, 1e-5) for s in shares), strict=True))
    counts = weight.new_tensor([share.numel() // 3 for share in shares])
    moments = torch.batch_norm_gather_stats_with_counts(x, *stats, *kept, 0.1, 1e-5, counts)
    assert_matches(kept, tuple(tensor.to(wide) for tensor in running))
    assert_matches(torch.batch_norm_elemt(x, weight, bias, *moments, 1e-5), y.to(dtype))
    *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
        grad, x, *moments, weight, True, True, True
    )
    assert_matches((grad_weight, grad_bias), (dw.to(wide), db.to(wide)))
    grad_input = torch.batch_norm_backward_elemt(grad, x, *moments, weight, *sums, counts.int())
    assert_matches(grad_input, dx.to(dtype))
