"""Sparse and nested tensors. Conformance covers their ops one by one; this is the rest."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")

LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
}


@pytest.fixture
def dense():
    return torch.randn(4, 6).relu()


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("device", ["mydev:0", "mydev:1"])
def test_members_are_views_on_the_tensors_device(dense, convert, device):
    for sparse in (
        convert(dense.to(device)),
        convert(dense).to(device),
        convert(dense).mydev().to(device),
    ):
        results = (sparse, sparse.values(), sparse.clone(), sparse * 2, copy.copy(sparse))
        assert {result.device for result in results} == {torch.device(device)}
        sparse.values().mul_(3)
        assert_matches(sparse.to_dense(), dense * 3)


@pytest.mark.parametrize("convert", LAYOUTS.values(), ids=LAYOUTS)
def test_in_place_ops_write_the_values_that_others_see(dense, convert):
    sparse = convert(dense).to("mydev")
    values = sparse.values()
    assert sparse.neg_() is sparse
    assert_matches(values, -convert(dense).values())


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_in_place_op_that_stores_more_elements(dense, layout):
    other = torch.randn(4, 6).relu()
    sparse = LAYOUTS[layout](dense).to("mydev")
    sparse += LAYOUTS[layout](other).to("mydev")
    assert_matches(sparse.to_dense(), dense + other)


def test_duplicates_stay_until_coalesced():
    indices, values = torch.tensor([[1, 0, 1]]), torch.tensor([1.0, 2, 3])
    sparse = torch.sparse_coo_tensor(indices, values, (2,), device="mydev", check_invariants=True)
    assert (sparse.is_coalesced(), sparse._nnz()) == (False, 3)
    assert sparse.coalesce().values().tolist() == [2, 4]
    assert "mydev" in repr(sparse)


def test_bad_indices_and_mixed_devices_raise(dense):
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        torch.sparse_coo_tensor([[5]], [1.0], (2,), device="mydev", check_invariants=True)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        dense.to_sparse().to("mydev") @ dense.T
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        dense.to_sparse() @ dense.T.to("mydev")
    with pytest.raises(NotImplementedError, match=r"aten::cos.* is not implemented for mydev"):
        dense.to_sparse().to("mydev").cos()


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad]
)
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_training_with_sparse_gradients(layer, optimizer):
    start = layer(10, 3, sparse=True)

    def train(device):
        model = copy.deepcopy(start).to(device)
        steps = optimizer(model.parameters(), lr=0.1)
        for ids in ([[1, 2, 2]], [[2, 7, 9]]):
            model(torch.tensor(ids, device=device)).square().sum().backward()
            assert model.weight.grad.is_sparse
            steps.step()
        return model.weight.detach()

    assert_matches(train("mydev"), train("cpu"))


def test_module_to_moves_sparse_parameters_and_gradients(dense):
    module = nn.ParameterList([dense.to_sparse()])
    module[0].grad = dense.to_sparse() * 2
    module.to("mydev")
    assert_matches([module[0].to_dense(), module[0].grad.to_dense()], [dense, dense * 2])


def test_sparse_results_leak_no_memory(dense):
    there = dense.to("mydev")
    before = torch.mydev.memory_allocated()
    for convert in LAYOUTS.values():
        convert(there).sin_().to_dense()
    assert torch.mydev.memory_allocated() == before


def test_a_graph_reads_a_sparse_tensor_but_makes_none(dense):
    sparse, x = dense.to_sparse_csr().to("mydev"), torch.ones(6, 2, device="mydev")
    graph = torch.mydev.Graph()
    with torch.mydev.graph(graph):
        y = sparse @ x
    sparse.values().mul_(2)
    graph.replay()
    assert_matches(y, 2 * dense @ torch.ones(6, 2))

    for write in (x.to_sparse, sparse.neg_):
        with pytest.raises(RuntimeError, match="sparse"), torch.mydev.graph(torch.mydev.Graph()):
            write()
    assert_matches(sparse.to_dense(), 2 * dense)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_attention_and_its_gradients(layout):
    pieces = [torch.randn(length, 2, 8) for length in (3, 5)]

    def attend(device):
        leaves = [piece.to(device, copy=True).requires_grad_() for piece in pieces]
        x = torch.nested.as_nested_tensor(leaves, layout=layout).transpose(1, 2)
        x = x.contiguous() if layout == torch.strided else x
        outputs = F.scaled_dot_product_attention(x, x, x).unbind()
        return outputs, torch.autograd.grad(sum(o.square().sum() for o in outputs), leaves)

    assert_matches(attend("mydev"), attend("cpu"))


@pytest.mark.parametrize("made_inside", [False, True])
def test_views_under_inference_mode_are_of_their_bases_kind(dense, made_inside):
    with torch.inference_mode(made_inside):
        nested = torch.nested.nested_tensor([dense[:1], dense[1:]], device="mydev")
        sparse = dense.to_sparse().to("mydev")
    with torch.inference_mode():
        views = [nested.unbind()[1], nested.transpose(1, 2)[1].T, sparse.permute(1, 0)]
        assert [view.is_inference() for view in views] == [made_inside] * 3
        assert_matches([view.to_dense() for view in views], [dense[1:], dense[1:], dense.T])
