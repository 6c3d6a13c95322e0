"""The toolkit on pretrained models, beside torch's own tools; fails if a target is missed.

It prints the tables of docs/toolkit.md, and downloads three models, of 700 MB in all.
"""

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images
from timing import in_turns

from torch_mydev.autograd import Cast, Offload, Quantize, save_policy
from torch_mydev.nn import fuse_causal_loss
from torch_mydev.ops import linear_cross_entropy

TEXT = (Path(__file__).resolve().parents[1] / "LICENSE").read_text() + torch.__doc__
DECODER, ENCODER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
CHUNKED = functools.partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
# Each with its most gradient error, and its largest share of the plain peak.
POLICIES = {Cast(torch.bfloat16): (0.02, 0.7), Quantize(8): (0.1, 0.5)}
Loss = Callable[[], torch.Tensor]
missed: list[str] = []


def require(what: str, value: float, most: float) -> str:
    missed.extend([what] * (value > most))
    return "  MISSED" * (value > most)


def tokens(name: str, batch: int, length: int) -> torch.Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT + torch.nn.LSTM.__doc__).input_ids
    return torch.tensor(ids[: batch * length], device="mydev").view(batch, length)


def peak_mib(work: Callable[[], object]) -> float:
    torch.mydev.synchronize()
    torch.mydev.empty_cache()
    torch.mydev.reset_peak_memory_stats()
    before = torch.mydev.memory_stats()["requested_bytes.all.current"]
    work()
    return float(torch.mydev.memory_stats()["requested_bytes.all.peak"] - before) / 2**20


def step(model: Any, loss: Loss, policy: Any = None) -> None:
    """The gradients stay allocated, so they count as part of the weights."""
    torch.manual_seed(0)
    model.zero_grad(set_to_none=False)
    with save_policy(default=policy) if policy else contextlib.nullcontext():
        value = loss()
    value.backward()


def measured(model: Any, loss: Loss, policy: Any = None) -> tuple[float, torch.Tensor]:
    step(model, loss, policy)
    peak = peak_mib(lambda: step(model, loss, policy))
    return peak, torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])


def lora() -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, use_cache=False)
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # As after some training; at 0, half of the gradients are too.
            torch.nn.init.normal_(parameter, std=0.01)
    return model.to("mydev").train()


def finetune() -> None:
    plain, ids = lora(), tokens(DECODER, 2, 128)
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    fused, both = (fuse_causal_loss(copy.deepcopy(model)) for model in (plain, checkpointed))

    def own(model: Any) -> tuple[Any, Loss]:
        return model, lambda: model(ids, labels=ids).loss

    def chunked() -> torch.Tensor:
        hidden = checkpointed.transformer(ids).last_hidden_state[:, :-1].flatten(0, 1)
        return CHUNKED(hidden, checkpointed.lm_head.weight, ids[:, 1:].flatten())

    setups = {
        "plain": own(plain),
        "torch's checkpointing": own(checkpointed),
        "torch's checkpointing and chunked loss": (checkpointed, chunked),
        "fuse_causal_loss": own(fused),
        "fuse_causal_loss and checkpointing": own(both),
        "fuse_causal_loss, checkpointing and Offload": (*own(both), Offload()),
        "fuse_causal_loss and Offload": (*own(fused), Offload()),
        "fuse_causal_loss and Cast(bfloat16)": (*own(fused), Cast(torch.bfloat16)),
        "fuse_causal_loss and Quantize(8)": (*own(fused), Quantize(8)),
        "Cast(bfloat16)": (*own(plain), Cast(torch.bfloat16)),
        "Quantize(8)": (*own(plain), Quantize(8)),
    }
    results = {name: measured(*setup) for name, setup in setups.items()}
    times = in_turns({name: functools.partial(step, *setup) for name, setup in setups.items()}, 3)
    exact, best = results["plain"][1], {}
    for name, (peak, grads) in results.items():
        error = float(grads.dist(exact) / exact.norm())
        print(f"  {name:<46}{peak:6.1f} MiB {times[name] / times['plain']:5.2f} x {error:8.3%}")
        if error < 1e-4:
            best[name.startswith("fuse")] = min(peak, best.get(name.startswith("fuse"), peak))
    ratio = best[True] / best[False]
    print(f"  our best exact peak / torch's: {ratio:.2f}{require('best peak', ratio, 0.999)}")


def pretrained() -> Iterator[tuple[str, Any, Loss]]:
    """Their activations dominate: the decoder has no logits, and the encoder's words are frozen."""
    decoder, text = fuse_causal_loss(lora()), tokens(DECODER, 4, 256)
    yield "distilgpt2", decoder, lambda: decoder(text, labels=text).loss

    encoder = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER).to("mydev")
    encoder.distilbert.embeddings.requires_grad_(False)
    ids = tokens(ENCODER, 8, 128)
    yield "DistilBERT", encoder, lambda: encoder(ids, labels=ids[:, 3] % 2).loss

    cnn = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = [torch.tensor(x).permute(2, 0, 1) / 64 - 2 for x in load_sample_images().images]
    crops = [photos[i % 2][:, 20 * i : 20 * i + 160, 40 * i : 40 * i + 160] for i in range(8)]
    images, labels = torch.stack(crops).to("mydev"), torch.arange(8, device="mydev") * 99
    yield "ResNet-50", cnn.to("mydev"), lambda: cnn(images, labels=labels).loss


def policies() -> None:
    for name, model, loss in pretrained():
        plain, exact = measured(model.train(), loss)
        for policy, (most_error, most_share) in POLICIES.items():
            peak, grads = measured(model, loss, policy)
            error, what = float(grads.dist(exact) / exact.norm()), f"{name} under {policy}"
            marks = require(what, error, most_error) + require(what, peak / plain, most_share)
            share = f"peak {peak / plain:.2f} of {plain:.0f} MiB"
            print(f"  {what:<50} error {error:6.2%}, {share}{marks}")


def head() -> None:
    """GPT-2's, against the better of plain logits and torch's chunks."""
    functions = {"plain": F.linear_cross_entropy, "chunks": CHUNKED, "ours": linear_cross_entropy}
    dtypes = torch.float32, torch.bfloat16
    for device, dtype, is_trained in itertools.product(("mydev", "cpu"), dtypes, (False, True)):
        x, w = (torch.randn(n, 768, device=device, dtype=dtype) / 5 for n in (512, 50257))
        target, sources = (
            torch.arange(512, device=device),
            [t.requires_grad_() for t in (x, w)[: 1 + is_trained]],
        )
        steps = {
            name: lambda f=f, inputs=(x, w, target), sources=sources: torch.autograd.grad(
                f(*inputs), sources
            )
            for name, f in functions.items()
        }
        what = f"{device}, {dtype}, {'trained' if is_trained else 'frozen'}"
        # torch's chunks take many times as long as plain logits.
        times = in_turns({name: steps[name] for name in ("plain", "ours")}, 5)
        ratio = times["ours"] / times["plain"]
        line = f"  {what:<34} time {ratio:.2f}{require(f'{what}: time', ratio, 1)}"
        if device == "mydev":
            *theirs, ours = map(peak_mib, steps.values())
            line += f", {ours:.1f} MiB against {theirs[0]:.1f} and {theirs[1]:.1f}"
            line += require(f"{what}: memory", ours, min(theirs))
        print(line, flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for part in (finetune, policies, head):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(part.__name__, flush=True)
            part()
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
