"""The toolkit within transformers' models."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support.memory import peak_bytes
from torch_mydev.autograd import Cast, Quantize, measure_policy
from torch_mydev.nn import fuse_causal_loss, split_grad


def tiny(kind, vocabulary=50):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {"num_key_value_heads": 2, "intermediate_size": 16, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocabulary, **sizes, **({} if kind == "gpt2" else more)
    )
    return transformers.AutoModelForCausalLM.from_config(config).to("mydev").train()


def outcome(model, ids, **more):
    torch.manual_seed(1)
    result = model(input_ids=ids, labels=ids.where(ids % 3 != 0, -100), **more)
    logits = result.logits[0]
    return (
        result.loss,
        logits,
        torch.autograd.grad(
            result.loss + logits.mean(), [p for p in model.parameters() if p.requires_grad]
        ),
    )


# The last caps its logits, and so has to compute them.
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("more", [{}, {"num_items_in_batch": 7}])
def test_a_fused_loss_gives_the_models_own_results(kind, more):
    model, ids = tiny(kind), torch.randint(50, (2, 9), device="mydev")
    fused = pickle.loads(pickle.dumps(fuse_causal_loss(copy.deepcopy(model))))
    assert_close(outcome(fused, ids, **more), outcome(model, ids, **more))
    assert type(fused.eval()(ids).logits) is torch.Tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_peft_it_holds_no_logits(dtype):
    model = peft.get_peft_model(tiny("llama", 20_000).to(dtype), peft.LoraConfig())
    ids, results = torch.randint(50, (2, 128), device="mydev"), []
    expected = model(input_ids=ids, labels=ids).loss
    fuse_causal_loss(model)

    def step():
        results.append(model(input_ids=ids, labels=ids))
        results[0].logits.float()  # As accelerate does with every result.
        results[0].loss.backward()

    assert peak_bytes(step) < 256 * 20_000
    assert_close(results[0].loss, expected, rtol=1e-4, atol=0)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize(
    "use",
    [
        Twice.apply,
        lambda logits: checkpoint(torch.sin, logits, use_reentrant=True),
        lambda logits: checkpoint(torch.sin, logits, use_reentrant=False),
        lambda logits: logits.float().mul_(2),
    ],
)
def test_every_use_of_the_logits_has_its_gradient(use):
    options = peft.LoraConfig(modules_to_save=["lm_head"])
    model, grads = peft.get_peft_model(tiny("llama"), options), []
    ids = torch.randint(50, (2, 9), device="mydev")
    for one in (model, fuse_causal_loss(copy.deepcopy(model))):
        result = one(input_ids=ids, labels=ids)
        (result.loss + use(result.logits).square().sum()).backward()
        grads.append([p.grad for p in one.parameters() if p.requires_grad])
    assert_close(*grads)


def test_logits_are_refused_once_the_head_has_changed():
    model, ids = fuse_causal_loss(tiny("gpt2")), torch.zeros(1, 2, dtype=torch.long, device="mydev")
    logits = model(ids).logits
    model.lm_head.weight.data.zero_()
    assert logits.shape == (1, 2, 50)
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        logits.argmax()
    with pytest.raises(TypeError, match="GPT2Model holds no transformers model that has the usual"):
        fuse_causal_loss(model.transformer)


def test_split_grad_converts_conv1d_and_names_what_it_leaves():
    model, ids = tiny("gpt2"), torch.randint(50, (2, 9), device="mydev")
    split = copy.deepcopy(model)
    with pytest.warns(
        UserWarning, match=r"wte and 1 more \(Embedding\), .*ln_1 and 2 more \(LayerNorm"
    ):
        split_grad(split, None, torch.neg)
    split = pickle.loads(pickle.dumps(split))
    for one in (model, split):
        torch.manual_seed(1)
        one(ids).logits.square().sum().backward()
    ours, plain = (one.transformer.h[0].mlp.c_fc for one in (split, model))
    assert isinstance(ours, type(plain))
    assert_close([ours.weight.grad, ours.bias.grad], [-plain.weight.grad, -plain.bias.grad])


@pytest.mark.slow
def test_default_policies_keep_a_pretrained_decoders_gradient():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    model.transformer.h[0].attn.requires_grad_()
    text = "The quick brown fox jumps over the lazy dog, and the dog does not seem to mind at all."
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model, ids = model.to("mydev").train(), ids.to("mydev")
    for policy, most in ((Cast(torch.bfloat16), 0.02), (Quantize(), 0.1)):
        costs = measure_policy(model, lambda: model(ids, labels=ids).loss, {type(model): policy})
        assert 0 < costs["all"].error < most
