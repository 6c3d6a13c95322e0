"""Single layers. Each sets its tensors up, and returns one round of forward and backward.

They follow the set-ups of Liger-Kernel's benchmarks. Several of those leave a second copy of the
module on the GPU, unused, which `twin` stands for.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Round = Callable[[], object]
BF16 = torch.bfloat16
VOCABULARY = 128256
twins: list[nn.Module] = []


def randn(*shape: int, dtype: torch.dtype = torch.float32, grad: bool = True) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def twin(module: Any) -> Any:
    twins.append(copy.deepcopy(module.cuda()))
    return module


def with_gradient(forward: Callable[[Tensor], Tensor], x: Tensor) -> Round:
    dy = torch.randn_like(x)
    return lambda: forward(x).backward(dy, retain_graph=True)


def cross_entropy(classes: int) -> Round:
    x, target = randn(16384, classes), torch.randint(classes, (16384,), device="cuda")
    return lambda: F.cross_entropy(x, target).backward()


def linear_cross_entropy(tokens: int) -> Round:
    head = twin(nn.Linear(4096, VOCABULARY, bias=False, dtype=BF16))
    x, target = randn(tokens, 4096, dtype=BF16), torch.randint(VOCABULARY, (tokens,), device="cuda")
    return lambda: F.cross_entropy(head(x), target).backward()


def layer_norm(width: int) -> Round:
    return with_gradient(twin(nn.LayerNorm(width)), randn(4096, width))


def group_norm(channels: int) -> Round:
    return with_gradient(twin(nn.GroupNorm(channels // 4, channels)), randn(128, channels, 512))


def rms_norm(width: int) -> Round:
    (weight,) = twin(nn.ParameterList([torch.ones(width)]))

    def forward(x: Tensor) -> Tensor:
        h = x.float()
        variance = h.pow(2).mean(-1, keepdim=True)
        h = h * torch.rsqrt(variance + 1e-6)
        return weight * h.to(x.dtype)

    return with_gradient(forward, randn(2048, width, dtype=BF16))


def _gated(activation: Callable[[Tensor], Tensor], batch: int, tokens: int) -> Round:
    sizes = (4096, 11008), (4096, 11008), (11008, 4096)
    gate, up, down = (nn.Linear(*size, bias=False, dtype=BF16).cuda() for size in sizes)
    x = randn(batch, tokens, 4096, dtype=BF16)

    def run() -> None:
        y = down(activation(gate(x)) * up(x))
        y.backward(torch.randn_like(y), retain_graph=True)

    return run


def swiglu(tokens: int) -> Round:
    return _gated(F.silu, 4, tokens)


def geglu(tokens: int) -> Round:
    return _gated(lambda x: F.gelu(x, approximate="tanh"), 8, tokens)


def kl_div(classes: int) -> Round:
    x, target = randn(16384, classes).log_softmax(-1), randn(16384, classes, grad=False).softmax(-1)
    return lambda: F.kl_div(x, target, reduction="batchmean").backward(retain_graph=True)


def _jensen_shannon(log_q: Tensor, log_p: Tensor) -> Tensor:
    mean = torch.lerp(log_q.exp(), log_p.exp(), 0.5)
    loss = sum(
        0.5 * F.kl_div(mean.log(), side, reduction="none", log_target=True).sum(-1)
        for side in (log_p, log_q)
    )
    return (loss / len(log_q)).sum()


def jsd(classes: int) -> Round:
    x, target = (randn(8192, classes, grad=grad).log_softmax(-1) for grad in (True, False))
    return lambda: _jensen_shannon(x, target).backward(retain_graph=True)


def linear_jsd(tokens: int) -> Round:
    heads = [nn.Linear(4096, VOCABULARY, bias=False, dtype=BF16).cuda() for _ in range(2)]
    inputs = [randn(tokens, 4096, dtype=BF16, grad=grad) for grad in (True, False)]

    def forward() -> Tensor:
        logits = [head(x) for head, x in zip(heads, inputs, strict=True)]
        logs = [(side / 1.0).log_softmax(-1) for side in logits]
        return _jensen_shannon(*(side.float() for side in logs)).to(BF16)

    return lambda: forward().backward()


def masked_attention(length: int) -> Round:
    *projections, out = twin(nn.ModuleList(nn.Linear(512, 512) for _ in range(4)))

    def forward(x: Tensor) -> Tensor:
        q, k, v = (layer(x).view(2, length, 8, 64).transpose(1, 2) for layer in projections)
        scores = q @ k.mT * 0.125
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda")
        scores = scores.masked_fill(~mask, -torch.inf)
        weights = scores.softmax(-1)
        return out((weights @ v).transpose(1, 2).contiguous().view(x.shape))

    return with_gradient(forward, randn(2, length, 512))


def convolved_attention(length: int) -> Round:
    convolution = twin(nn.Conv2d(4, 4, 3, padding=1, dtype=BF16))

    def forward(x: Tensor) -> Tensor:
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device="cuda").tril()
        scores = x.masked_fill(~mask, x.new_tensor(-1e9))
        weights = scores.softmax(-1)
        return convolution(weights).masked_fill(~mask, x.new_tensor(0))

    return with_gradient(forward, randn(2, 4, length, length, dtype=BF16))


def sparsemax(width: int) -> Round:
    def forward(x: Tensor) -> Tensor:
        ordered, _ = x.sort(-1, descending=True)
        sums = ordered.cumsum(-1)
        bounds = 1 + torch.arange(1, width + 1, dtype=x.dtype, device="cuda") * ordered
        is_kept = bounds > sums
        count = is_kept.sum(-1, keepdim=True).clamp(min=1)
        return (x - ((ordered * is_kept).sum(-1, keepdim=True) - 1) / count).clamp(min=0)

    return with_gradient(forward, randn(2048, width))


def softmax(width: int) -> Round:
    x = randn(width)

    def run() -> None:
        y = x.softmax(-1)
        y.backward(torch.ones_like(y), retain_graph=True)

    return run


def rotary(width: int) -> Round:
    size = width // 32
    q, k = (randn(1, 2048, heads, size, dtype=BF16).transpose(1, 2) for heads in (32, 8))
    gradients = torch.randn_like(q), torch.randn_like(k)
    positions = torch.arange(2048, device="cuda")
    angles = (positions[:, None].float() @ randn(1, size // 2, grad=False)).repeat(1, 2)
    cos, sin = angles.cos().to(BF16), angles.sin().to(BF16)

    def swapped(first: Tensor, second: Tensor) -> Tensor:
        return torch.cat((-second, first), -1)

    def turn(x: Tensor) -> Tensor:
        return x * cos + swapped(x[..., : size // 2], x[..., size // 2 :]) * sin

    return lambda: torch.autograd.grad((turn(q), turn(k)), (q, k), gradients, retain_graph=True)
