"""How other inputs are made from a call that works."""

import pytest
import torch
import torch.nn.functional as F

from torch_mydev.conformance._explaining import literals
from torch_mydev.conformance._inputs import extremes, layouts
from torch_mydev.conformance._inputs.filling import Fill, Filler
from torch_mydev.conformance._inputs.growing import Growth


def grown(function, *tensors, length=65537, fill=Fill.FREE):
    """The arguments at that length, for each axis."""
    filler = Filler(fill, torch.float32)
    growth = Growth(tensors, lambda tree: function(*tree), filler, with_integers=True)
    return [growth.along({axis: length}) for axis in growth.axes]


def long_places(tensors):
    return [(n, dim) for n, t in enumerate(tensors) for dim in range(t.dim()) if t.shape[dim] > 999]


def test_sizes_that_must_agree_grow_together_and_no_others():
    found = grown(torch.mm, torch.rand(5, 5), torch.rand(5, 5))
    assert list(map(long_places, found)) == [[(0, 0)], [(0, 1), (1, 0)], [(1, 1)]]


def test_a_convolution_grows_in_batch_channels_and_image():
    found = grown(F.conv1d, torch.rand(2, 3, 7), torch.rand(4, 3, 2), torch.rand(4), length=1025)
    for places in ([(0, 0)], [(0, 1), (1, 1)], [(0, 2)], [(1, 0), (2, 0)]):
        assert places in list(map(long_places, found))


def test_indices_reach_the_end_of_what_has_grown():
    index, table = torch.tensor([0, 2, 1]), torch.rand(4, 6)
    assert 65536 in [int(index.max()) for index, _ in grown(F.embedding, index, table)]


def test_a_grown_matrix_can_still_be_factored():
    x = torch.randn(4, 4)
    ((large,),) = grown(
        torch.linalg.cholesky, x @ x.T + torch.eye(4), length=129, fill=Fill.MATRICES
    )
    assert large.shape == (129, 129)
    assert torch.linalg.cond(large) < 10


def test_the_greatest_value_lies_in_the_tail():
    ((large,),) = grown(torch.amax, torch.rand(5))
    assert large.argmax() == 65536


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.int32, [2**24 + 1, -(2**31)]),
        (torch.int64, [2**53 + 1, 2**63 - 1]),
        (torch.uint8, [255]),
    ],
)
def test_integers_pass_what_floats_hold_and_reach_their_limits(dtype, values):
    assert set(values) <= set(extremes.integers(dtype).tolist())


@pytest.mark.parametrize(
    "lay_out",
    [
        layouts.at_offset,
        layouts.channels_last,
        layouts.expanded,
        layouts.guarded,
        layouts.transposed,
        layouts.with_padded_channels,
        layouts.with_padded_rows,
    ],
)
def test_a_layout_keeps_the_values_and_its_source_gives_it_back(lay_out):
    x = torch.randn(1, 3, 4, 5).repeat(2, 1, 1, 1)
    made = lay_out(x)

    def geometry(tensor):
        return tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()

    assert torch.equal(made, x)
    assert geometry(made) != geometry(x)
    scope = {"torch": torch, "device": "cpu"}
    exec("\n".join(literals.assignments("x", made, is_moved=True)), scope)
    assert (scope["x"].tolist(), geometry(scope["x"])) == (x.tolist(), geometry(made))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("repeats", [1, 5])
def test_a_script_has_the_very_bits(dtype, repeats):
    finite = extremes.finite_floats(dtype, to_the_limits=True)
    x = torch.cat([finite, extremes.denormals(dtype), finite[:1] - torch.inf]).repeat(repeats)
    scope = {"torch": torch}
    exec("\n".join(literals.assignments("x", x, is_moved=False)), scope)
    assert torch.equal(scope["x"].view(torch.uint8), x.view(torch.uint8))
