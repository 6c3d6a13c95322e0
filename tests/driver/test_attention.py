import pytest
import torch
import torch.nn.functional as F

from support import SUMMED_IN_FLOAT32, assert_near_float64, assert_same_as_cpu, launches

# Batch, heads, heads of key and value, queries, keys and features.
SHAPES = [
    (2, 3, 3, 7, 7, 8),
    (1, 4, 2, 2, 300, 64),
    (2, 2, 1, 290, 290, 20),
    (1, 1, 1, 530, 50, 33),
    (1, 2, 2, 50, 530, 256),
]


def operands(shape, dtype=torch.float32):
    """Heads lie side by side, as a projection leaves them."""
    batch, heads, shared, queries, keys, features = shape
    sizes = [(queries, heads), (keys, shared), (keys, shared)]
    made = (torch.randn(batch, *size, features).to(dtype) for size in sizes)
    return [x.transpose(1, 2).requires_grad_() for x in made]


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize("masking", ["none", "causal", "added", "padding"])
@pytest.mark.parametrize("shape", SHAPES)
def test_values_and_gradients(shape, masking, dtype):
    batch, _, _, queries, keys, _ = shape
    mask = {
        "added": torch.randn(queries, keys).to(dtype),
        "padding": torch.arange(keys).expand(batch, 1, 1, keys) >= keys - 3,
    }.get(masking)

    def attend(*tensors):
        is_causal = masking == "causal"
        return F.scaled_dot_product_attention(*tensors, is_causal=is_causal, enable_gqa=True)

    with launches() as names:
        assert_near_float64(
            attend, *operands(shape, dtype), mask, ulps=16 if dtype.itemsize == 4 else 2
        )
    assert {"attention_forward", "attention_backward"} <= set(names)


@pytest.mark.parametrize("shape", [(1, 6, 2, 5, 1, 1), (2, 4, 2, 1, 30, 5)])
def test_one_key_or_one_query_and_a_scale(shape):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, scale=-3.0, enable_gqa=True)

    assert_same_as_cpu(attend, *operands(shape), check_stride=True)


def test_a_query_that_sees_no_key_gives_zeros_and_the_cpus_strides():
    mask = torch.zeros(7, 7).index_fill_(0, torch.tensor(2), -torch.inf)

    def attend(*tensors):
        return torch._scaled_dot_product_flash_attention_for_cpu(*tensors[:3], attn_mask=tensors[3])

    assert_same_as_cpu(attend, *operands(SHAPES[0]), mask, check_stride=True)


def test_a_nan_query_spoils_only_its_own_row():
    query, key, value = (x.detach() for x in operands(SHAPES[0]))
    query[1, 2, 3, 0] = torch.nan
    output = F.scaled_dot_product_attention(query.mydev(), key.mydev(), value.mydev()).cpu()
    assert torch.equal(output.isnan(), query.isnan().any(-1, keepdim=True).expand_as(output))


def test_long_features_take_the_bridge_in_float32():
    with launches() as names:
        tensors = operands((1, 2, 2, 9, 9, 300), torch.float16)
        assert_near_float64(F.scaled_dot_product_attention, *tensors, ulps=2)
    assert "aten::_scaled_dot_product_flash_attention_for_cpu_backward" in names
