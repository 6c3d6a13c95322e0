"""Small models of the common families. Each takes a batch, and returns its loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS, WIDTH, HEADS, LENGTH = 101, 64, 4, 33


class Classifier(nn.Sequential):
    def forward(self, x: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        return F.cross_entropy(super().forward(x), labels, label_smoothing=0.1)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Any:
        return x + super().forward(x)


def _convolution(ins: int, outs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(ins, outs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outs))


def _head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


def mlp() -> nn.Module:
    hidden = [nn.Linear(192, 129), nn.BatchNorm1d(129), nn.ReLU(), nn.Linear(129, 64), nn.Tanh()]
    return Classifier(nn.Flatten(), *hidden, nn.Linear(64, 10))


def resnet() -> nn.Module:
    stem = [_convolution(3, 16, 7, stride=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    block = Residual(_convolution(16, 16, 3), nn.ReLU(), _convolution(16, 16, 3))
    return Classifier(*stem, block, nn.ReLU(), _convolution(16, 33, 1, stride=2), *_head(33))


def mobilenet() -> nn.Module:
    wide = [_convolution(8, 24, 1), nn.ReLU6(), _convolution(24, 24, 3, groups=24), nn.SiLU()]
    block = Residual(*wide, _convolution(24, 8, 1))
    model = Classifier(_convolution(3, 8, 3, stride=2), nn.Hardswish(), block, *_head(8))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        down = [nn.AvgPool2d(2), nn.Conv2d(8, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.LeakyReLU()]
        up = [nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear")]
        self.inner = nn.Sequential(*down, *up)
        self.last = nn.Conv2d(16, 3, 3, padding=1, padding_mode="reflect")

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.first(images)
        return F.mse_loss(self.last(torch.cat([x, self.inner(x)], 1)), images)


def _encoder(**options: Any) -> nn.TransformerEncoder:
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 96, 0.0, "gelu", batch_first=True, **options)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, 4)
        self.summary = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.encoder, self.head = _encoder(norm_first=True), nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = self.encoder(torch.cat([self.summary.expand(len(x), -1, -1), x], 1))
        return F.cross_entropy(self.head(x[:, 0]), labels)


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.encoder, self.head = _encoder(), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        is_hidden = tokens % 3 == 1
        x = self.words(tokens.masked_fill(is_hidden, 1))
        x = self.encoder(x, src_key_padding_mask=tokens == 0)
        return F.cross_entropy(self.head(x).transpose(1, 2), tokens.masked_fill(~is_hidden, -100))


class LanguageModel(nn.Module):
    """`step` gives the logits of new tokens, and a state that stands for all so far."""

    def step(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.step(tokens[:, :-1])[0].flatten(0, 1), tokens[:, 1:].flatten())

    def generate(self, prompt: Tensor, known: Tensor | None) -> Iterator[Tensor]:
        """Yields each step's logits. With `known` tokens it follows those, so that a near tie
        can't send two devices different ways."""
        tokens, state = prompt, None
        for place in range(6):
            logits, state = self.step(tokens, state)
            yield logits[:, -1]
            tokens = logits[:, -1:].argmax(-1) if known is None else known[:, place : place + 1]


class Decoder(LanguageModel):
    """GPT-2's kind, or Llama's: RMS norm, rotary positions, grouped queries and a gate."""

    def __init__(self, is_llama: bool) -> None:
        super().__init__()
        self.is_llama, self.key_heads = is_llama, HEADS // (1 + is_llama)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = None if is_llama else nn.Embedding(2 * LENGTH, WIDTH)
        self.norms = nn.ModuleList(
            nn.RMSNorm(WIDTH, 1e-6) if is_llama else nn.LayerNorm(WIDTH) for _ in range(3)
        )
        self.into = nn.Linear(WIDTH, WIDTH // HEADS * (HEADS + 2 * self.key_heads), not is_llama)
        self.out_of = nn.Linear(WIDTH, WIDTH, not is_llama)
        self.up, self.down = nn.Linear(WIDTH, 130 * (1 + is_llama)), nn.Linear(130, WIDTH)

    def step(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        start = state[0].shape[2] if state else 0
        places = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        x = self.words(tokens) + (self.places(places) if self.places else 0)
        heads = self.into(self.norms[0](x)).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
        query, key, value = heads.split([HEADS, self.key_heads, self.key_heads], 1)
        if self.is_llama:
            query, key = _rotated(query, places), _rotated(key, places)
        if state:
            key, value = torch.cat([state[0], key], 2), torch.cat([state[1], value], 2)
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=not state, enable_gqa=self.is_llama
        )
        x = x + self.out_of(mixed.transpose(1, 2).flatten(2))
        wide = self.up(self.norms[1](x))
        if self.is_llama:
            x = x + self.down(F.silu(wide[..., :130]) * wide[..., 130:])
        else:
            x = x + self.down(F.gelu(wide, approximate="tanh"))
        return F.linear(self.norms[2](x), self.words.weight) / 8, (key, value)


def _rotated(x: Tensor, places: Tensor) -> Tensor:
    steps = torch.arange(x.shape[-1] // 2, device=x.device)
    angles = places[:, None] * 1e4 ** (steps / -len(steps))
    (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Recurrent(LanguageModel):
    def __init__(self, kind: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 33), nn.Linear(WIDTH, WORDS)
        self.layers = kind(33, WIDTH, 2, batch_first=True)

    def step(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        x, state = self.layers(self.words(tokens), state)
        return self.head(x), state


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(WORDS, 16, mode=m) for m in ("sum", "mean"))
        self.top = nn.Sequential(nn.Linear(36, 33), nn.ELU(), nn.Linear(33, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        features = torch.stack([bag(tokens) for bag in self.bags], 1) / 4
        x = torch.cat([features.flatten(1), features.bmm(features.mT).flatten(1)], 1)
        clicks = (tokens[:, :1] % 2).to(features.dtype)
        return F.binary_cross_entropy_with_logits(self.top(x), clicks)


def _images(side: int) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (torch.randn(6, 3, side, side), torch.randint(10, (6,)))


def _tokens() -> tuple[Tensor, ...]:
    tokens = torch.randint(2, WORDS, (3, LENGTH + 1))
    tokens[0, -9:] = 0
    return (tokens,)


@dataclass(frozen=True)
class Family:
    build: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, ...]]
    takes_adam: bool = True
    generates: bool = False


FAMILIES = {
    "mlp": Family(mlp, _images(8)),
    "resnet": Family(resnet, _images(33), takes_adam=False),
    "mobilenet": Family(mobilenet, _images(17), takes_adam=False),
    "unet": Family(UNet, _images(12)),
    "vit": Family(VisionTransformer, _images(16)),
    "bert": Family(Bert, _tokens),
    "gpt": Family(lambda: Decoder(is_llama=False), _tokens, generates=True),
    "llama": Family(lambda: Decoder(is_llama=True), _tokens, generates=True),
    "lstm": Family(lambda: Recurrent(nn.LSTM), _tokens, takes_adam=False, generates=True),
    "gru": Family(lambda: Recurrent(nn.GRU), _tokens, generates=True),
    "recommender": Family(Recommender, _tokens),
}
