"""test_opencl.py runs these with MYDEV_FALLBACK=error, on a driver that has the ABI's kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import torch_mydev
from support import assert_matches, assert_same_as_cpu, to_device

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 100}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, bos_token_id=1, eos_token_id=2)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**SMALL, num_key_value_heads=2, intermediate_size=64)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, intermediate_size=64)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    ),
}


def batch_for(name):
    if name == "resnet":
        return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4)}
    ids = torch.randint(3, 100, (2, 12))
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def moved(batch, device):
    return {key: value.to(device) for key, value in batch.items()}


@pytest.mark.parametrize("name", MODELS)
def test_adamw_steps_match_the_cpus(name):
    start, batch = MODELS[name](), batch_for(name)
    start.train(name == "resnet")  # The device draws other masks for dropout.

    def train(device):
        model, seen = copy.deepcopy(start).to(device), []
        # With the usual eps, a gradient that is 0 but for rounding would move a key's bias.
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(**moved(batch, device)).loss
            loss.backward()
            seen += [
                loss.item(),
                [parameter.grad.to("cpu", copy=True) for parameter in model.parameters()],
            ]
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        return seen, moved(model.state_dict(), "cpu")

    torch.testing.assert_close(train("mydev"), train("cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_training_with_dropout_lowers_the_loss(name):
    model, batch = MODELS[name]().to("mydev"), moved(batch_for(name), "mydev")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, fused=True), []
    for _ in range(5):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"do_sample": True, "top_k": 3, "top_p": 1e-3, "repetition_penalty": 1.3},
    ],
    ids=["greedy", "beams", "sampled from one token"],
)
def test_decoders_generate_the_cpus_tokens(name, options):
    model, batch = MODELS[name]().eval(), batch_for(name)
    del batch["labels"]

    def generate(device):
        inputs = moved(batch, device)
        return (
            model.to(device)
            .generate(**inputs, **options, max_new_tokens=6, pad_token_id=0)
            .tolist()
        )

    assert generate("cpu") == generate("mydev")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.half() * 0.1 + x.bfloat16(),
        lambda x: x.half() == x.flatten()[5].item(),
        lambda x: torch.where(x > 0, x.long(), 2.5),
        lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2),
        lambda x: F.conv_transpose2d(x, x.transpose(0, 1)[:, :, :2, :3], stride=2),
        lambda x: x[x > 0.5].roll(2),
        lambda x: (x.detach().half() / 8) * (x.detach()[0, 0, 0, 0] * 0 + 65536),
        lambda x: x.index_add(1, torch.tensor([0, 3, 0], device=x.device), x[:, 1:], alpha=2),
        lambda x: x[:, [0, -1], :, [[1], [2]]],
        lambda x: x.transpose(0, 2).flip(1).log_softmax(1).max(2),
        lambda x: x.var(1) + x.cumsum(3).topk(2, 1).values.sum(1),
        lambda x: torch.cat([x, x.long()], 2).tril(),
    ],
)
def test_an_op_matches_the_cpu(call):
    assert_same_as_cpu(call, torch.randn(2, 4, 5, 6, requires_grad=True), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("size", [130, 1024])
def test_a_large_product_at_an_offset_overwrites_nans(size):
    a, b = torch.randn(2, 3, size, size)[:, 1:]
    x, out = to_device(a), torch.full((2, size, size), torch.nan, device="mydev")
    torch.bmm(x, to_device(b).mT, out=out)
    assert_matches(out, (a.double() @ b.double().mT).float(), rtol=0, atol=size * 3e-7)
    assert_matches(
        x.baddbmm(x, out, alpha=1e-3, beta=2),
        a.baddbmm(a, out.cpu(), alpha=1e-3, beta=2),
        rtol=0,
        atol=1e-4,
    )


def test_an_op_that_needs_a_missing_kernel_is_named_and_changes_nothing():
    x = torch.ones(3, device="mydev")
    with pytest.raises(NotImplementedError, match="aten::lgamma_"):
        x.lgamma_()
    assert x.tolist() == [1, 1, 1]


def test_a_bad_index_fails_at_the_next_wait_and_once():
    x = torch.ones(3, device="mydev")
    with pytest.raises(IndexError, match="index 3 is out of bounds for a dimension with size 3"):
        x[torch.tensor([0, 3], device="mydev")].cpu()
    assert x.tolist() == [1, 1, 1]


def test_random_numbers_follow_the_seed_and_a_graph_draws_new_ones():
    def draw():
        return torch.randn(1000, device="mydev") + torch.rand(1000, device="mydev")

    torch.manual_seed(1)
    first, second = draw().cpu(), draw().cpu()
    assert abs(first.mean() - 0.5) < 0.15 and abs(first.var() - 13 / 12) < 0.2
    with torch.mydev.graph(graph := torch.mydev.Graph()):
        drawn = draw()
    torch.manual_seed(1)
    for expected in (first, second):
        graph.replay()
        assert torch.equal(drawn.cpu(), expected)


def test_the_sanitizer_finds_nothing_in_a_step():
    model, batch = MODELS["gpt2"]().to("mydev"), moved(batch_for("gpt2"), "mydev")
    with torch_mydev.sanitize():
        model(**batch).loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        model.generate(batch["input_ids"], max_new_tokens=2, pad_token_id=0, do_sample=True).cpu()


@pytest.mark.parametrize("wait", [lambda x: x[x > 0], torch.nonzero, lambda x: x.equal(x)])
def test_a_wait_within_a_decomposition_reports_an_earlier_failure(wait):
    x = torch.ones(3, device="mydev")
    x[torch.tensor([9], device="mydev")]
    with pytest.raises(IndexError, match="index 9"):
        wait(x)


def test_a_fused_step_that_meets_a_missing_kernel_changes_nothing():
    parameters = [torch.ones(shape, device="mydev") for shape in ([2], [1] * 8 + [2])]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(NotImplementedError, match="_fused_adamw_"):
        torch.optim.AdamW(parameters, fused=True).step()
    assert parameters[0].tolist() == [1, 1]
