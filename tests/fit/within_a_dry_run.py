"""What a program meets in a dry run. test_dry_run.py runs this under `mydev fit --gpu a100`."""

import copy
import json
import math
import resource
import struct
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_mydev import _C

MIB, GIB = 2**20, 2**30


def large(*shape, **options):
    return torch.randn(shape or (2048, 2048), device="cuda", **options)


def guesses():
    """How many values have been read, and the ops whose sizes were guessed."""
    found = _C.read_ledger()[2]
    counts = sum((Counter({op: count}) for _, op, _, count in found), Counter())
    return counts.pop("", 0), counts


@pytest.fixture(autouse=True)
def _takes_little_ram():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 700 * 1024
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch.cuda.empty_cache()


def test_a_seeded_program_draws_its_own_numbers():
    torch.manual_seed(0)
    first = torch.rand(10**6)[0].item()
    after = torch.rand(1).item()
    torch.manual_seed(0)
    pieces = [torch.rand(10**5) for _ in range(10)]
    assert (first, after) == (pieces[0][0].item(), torch.rand(1).item())


def test_small_and_integer_tensors_are_real():
    before = guesses()
    x = torch.randn(30, 30)
    torch.testing.assert_close((x.cuda() @ x.cuda()).cpu(), x @ x)
    places = torch.arange(3000, device="cuda")
    assert (places[:, None] >= places).sum().item() == 3000 * 3001 // 2
    assert guesses() == before


def test_a_value_is_harmless_and_noted():
    x, before = large(), guesses()[0]
    assert math.isfinite(((x - x).sum() / (x - x).sum()).log().item())
    assert x.isfinite().all() and not x.isnan().any()
    assert x[0, :2].tolist() == [1, 1]
    assert guesses()[0] == before + 4
    assert torch.linalg.solve(x, x).shape == x.shape


def test_what_follows_from_a_guess_is_noted_until_it_is_overwritten():
    tokens = torch.cat([torch.tensor([7], device="cuda"), large(1, 10**6).argmax(1)])
    before = guesses()[0]
    assert (tokens + 1).tolist() == [8, 500_001]
    assert tokens.fill_(3).tolist() == [3, 3]
    assert guesses()[0] == before + 1


def test_choices_are_spread_evenly():
    experts = large(80_000, 8).topk(2).indices
    assert experts.flatten().bincount().tolist() == [20_000] * 8
    assert (experts[:, 0] != experts[:, 1]).all()


def test_a_real_mask_gives_the_real_size_and_another_the_largest():
    x, before = large(), guesses()[1].get("aten::index.Tensor", 0)
    keep = torch.arange(2048, device="cuda") < 5
    assert x[keep].shape == (5, 2048) and x.masked_select(keep).shape == (5 * 2048,)
    assert guesses()[1].get("aten::index.Tensor", 0) == before
    assert x[x < 0].shape == (2048**2,)
    assert guesses()[1]["aten::index.Tensor"] == before + 1


def test_small_operands_may_have_a_result_larger_than_ram():
    row, before = torch.ones(100_000, device="cuda"), torch.cuda.memory_allocated()
    square = row[:, None] * row
    assert torch.cuda.memory_allocated() - before == pytest.approx(square.nbytes, abs=MIB)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: large() @ large(3, 10**6), "mat1 and mat2 shapes cannot be multiplied"),
        (lambda: large() + large(3, 10**6), "must match the size of tensor b"),
        (lambda: large() + torch.ones(2048), "Expected all tensors to be on the same device"),
        (lambda: large() @ large(dtype=torch.half), "same dtype"),
        (lambda: F.conv1d(large(), large(4, 2048, 1, dtype=torch.half)), "type"),
    ],
)
def test_a_wrong_call_has_its_usual_error(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_an_op_with_no_shapes_is_computed_while_it_is_small():
    library = torch.library.Library("fit_test", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: torch.cat([x, x]), "CPU")
    assert torch.ops.fit_test.twice(large()).shape == (4096, 2048)
    with pytest.raises(RuntimeError, match=r"has to compute fit_test::twice.*register_fake"):
        torch.ops.fit_test.twice(large(GIB))


def test_an_overflow_is_never_found():
    model, scaler = nn.Linear(2048, 2048).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(model.parameters())
    scaler.scale(model(large()).sum()).backward()
    scaler.step(optimizer)
    assert len(optimizer.state) == 2


@pytest.mark.parametrize("make", [torch.randn, torch.zeros, torch.ones, torch.empty])
def test_a_model_on_the_cpu_takes_no_ram(make):
    model = nn.ParameterList(make(20_000, 20_000) for _ in range(8)).append(make(10**5, 10**5))
    before = torch.cuda.memory_allocated()
    model = copy.deepcopy(model).half().cuda()
    size = sum(p.nbytes for p in model)
    assert torch.cuda.memory_allocated() - before == pytest.approx(size, rel=1e-3)


def test_computed_weights_and_integer_zeros_take_no_ram():
    masks = [torch.ones(4096, 4096).tril() for _ in range(24)]
    packed = torch.zeros(GIB, dtype=torch.int32)
    assert packed[-1] == 0 and masks[0][0, 1] == 0
    before = guesses()[1].get("aten::index.Tensor", 0)
    packed[:4096][masks[-1][0] > 0]
    assert guesses()[1]["aten::index.Tensor"] == before + 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_sampler_that_rejects_ends(device):
    weight = torch.empty(GIB, device=device)
    assert nn.init.trunc_normal_(weight, std=0.02, a=-0.04, b=0.04) is weight


def test_data_on_the_cpu_stays_real():
    table = torch.arange(4_000_000, dtype=torch.float64).view(-1, 4).float()
    assert (table * 2)[5].tolist() == [40, 42, 44, 46]


def test_weights_are_not_read(tmp_path):
    from safetensors.torch import load_file

    header = {
        "steps": {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]},
        "weight": {"dtype": "F16", "shape": [32, GIB // 2], "data_offsets": [8, 8 + 32 * GIB]},
    }
    text = json.dumps(header).encode().ljust(256)
    with open(tmp_path / "weights", "wb") as file:
        file.write(struct.pack("Q", len(text)) + text + struct.pack("q", 7))
        file.truncate(file.tell() + 32 * GIB)  # A hole, which takes no room on the disk.
    tensors = load_file(tmp_path / "weights")
    assert tensors["steps"].item() == 7
    assert tensors["weight"].bfloat16().cuda().shape == (32, GIB // 2)


def test_past_the_capacity_it_frees_the_cache_and_goes_on():
    free, total = torch.cuda.mem_get_info()
    assert 400 * MIB < total - free - torch.cuda.memory_reserved() < 600 * MIB
    reserved = torch.cuda.memory_reserved()
    large(15 * GIB)
    kept = large(20 * GIB)
    assert torch.cuda.memory_reserved() == reserved + kept.nbytes
    assert _C.overdraft(0) == kept.nbytes - free and torch.cuda.mem_get_info()[0] == 0


def peak_of(work):
    work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def attention_backward():
    q, k, v = (large(1, 1024, n, 128, dtype=torch.half, requires_grad=True) for n in (32, 8, 8))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)
    return lambda: torch.autograd.grad(out, (q, k, v), q, retain_graph=True)


def embedding_backward():
    grad, ids = large(10_000, 1024), torch.arange(10_000, device="cuda")
    return lambda: torch.ops.aten.embedding_dense_backward(grad, ids, 2048, -1, False)


@pytest.mark.parametrize(
    ("prepare", "mib"),
    [
        # The gradients, that of the queries in float32, and those of keys and values for each head.
        (attention_backward, 12 + 16 + 2 * 8),
        (embedding_backward, 8 + (1000 + 2048) / 256),
        (lambda: partial(torch.sum, large(8192, 4096), 0), 108),
        (lambda: partial(torch.mm, large(), large(1).expand(2048, 2048)), 2 * 16),
        (lambda: partial(torch.softmax, large().mT, 1), 2 * 16),
    ],
)
def test_the_temporaries_of_cudas_kernels_count(prepare, mib):
    assert peak_of(prepare()) == pytest.approx(mib, abs=1.5)


@pytest.mark.parametrize(
    ("settings", "reserved", "after_emptying"),
    [
        ("", 100 + 200, 200 + 100),
        ("expandable_segments:True", 240, 240),
        ("max_split_size_mb:64", 100 + 30 + 200, 30 + 200),
        ("roundup_power2_divisions:2", 128 + 256, 128 + 256),
    ],
)
def test_the_allocators_settings(settings, reserved, after_emptying):
    torch._C._accelerator_setAllocatorSettings(settings)
    before = torch.cuda.memory_reserved()
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    kept = [torch.empty(n * MIB, dtype=torch.uint8, device="cuda") for n in (30, 200)]
    assert torch.cuda.memory_reserved() - before == reserved * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before == after_emptying * MIB
    del kept[0]
    torch.cuda.empty_cache()
    expected = {"expandable_segments:True": 220, "roundup_power2_divisions:2": 256}
    assert torch.cuda.memory_reserved() - before == expected.get(settings, 200) * MIB
    assert sum(s["total_size"] for s in torch.cuda.memory_snapshot()) >= kept[0].nbytes


# Peak allocated MiB on real GPUs, from benchmarks/gpu_memory/figures.csv.
@pytest.mark.parametrize(
    ("workload", "size", "mib"),
    [
        ("cross_entropy", 131072, 40960.125),
        ("layer_norm", 16384, 1280.53),
        ("rms_norm", 32768, 2560.38),
        ("sparsemax", 32768, 2816),
        ("convolved_attention", 1024, 178.97),
        ("swiglu", 8192, 6372.25),
    ],
)
def test_a_layer_peaks_as_on_a_gpu(workload, size, mib, request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks/gpu_memory")
    import layers

    layers.twins.clear()
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    work = getattr(layers, workload)(size)
    work()
    torch.cuda.reset_peak_memory_stats()
    work()
    assert (torch.cuda.max_memory_allocated() - before) / MIB == pytest.approx(mib, rel=0.01)
