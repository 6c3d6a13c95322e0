"""Whole models, as people write them. Each takes a device and returns one step to repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from timing import Step
from torch import nn

Loss = Callable[[], torch.Tensor]
Task = Callable[[str], tuple[nn.Module, Loss]]


@dataclass(frozen=True)
class Row:
    """One kind of work, at two sizes."""

    name: str
    target: float  # The most that device time / the rival's time may be.
    small: Callable[[str], Step]
    large: Callable[[str], Step]


def training(task: Task, half: torch.dtype | None, device: str) -> Step:
    """With AdamW. The rival has no GPU, and so stays in float32."""
    model, loss = task(device)
    # A fixed batch is soon learnt, and the gradients then shrink into slow denormal numbers.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6)
    is_mixed = half is not None and device != "cpu"
    scaler = torch.amp.GradScaler(device, 256.0, enabled=is_mixed and half == torch.float16)

    def plain_step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def mixed_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, half):
            value = loss()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()

    return mixed_step if is_mixed else plain_step


def on_text(model: Any, batch: int, length: int, device: str) -> tuple[nn.Module, Loss]:
    tokens = torch.randint(model.config.vocab_size, (batch, length)).to(device)
    return model.to(device), lambda: model(input_ids=tokens, labels=tokens).loss


def on_images(model: Any, batch: int, side: int, device: str) -> tuple[nn.Module, Loss]:
    images = torch.randn(batch, 3, side, side).to(device)
    labels = torch.randint(model.config.num_labels, (batch,)).to(device)
    return model.to(device), lambda: model(pixel_values=images, labels=labels).loss


def transformer_sizes(width: int, layers: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 64}


def decoder(width: int, layers: int) -> Any:
    sizes = transformer_sizes(width, layers) | {"intermediate_size": width * 11 // 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=8000, num_key_value_heads=width // 128)
    return transformers.LlamaForCausalLM(config)


def llama(width: int, layers: int, batch: int, length: int, device: str) -> tuple[nn.Module, Loss]:
    return on_text(decoder(width, layers), batch, length, device)


def bert(width: int, layers: int, batch: int, length: int, device: str) -> tuple[nn.Module, Loss]:
    config = transformers.BertConfig(**transformer_sizes(width, layers), vocab_size=8000)
    return on_text(transformers.BertForMaskedLM(config), batch, length, device)


def vit(width: int, layers: int, batch: int, side: int, device: str) -> tuple[nn.Module, Loss]:
    config = transformers.ViTConfig(**transformer_sizes(width, layers), image_size=side)
    return on_images(transformers.ViTForImageClassification(config), batch, side, device)


def resnet(depth: int, batch: int, side: int, device: str) -> tuple[nn.Module, Loss]:
    shallow = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(**{18: shallow, 50: {}}[depth])
    return on_images(transformers.ResNetForImageClassification(config), batch, side, device)


def mobilenet(width: float, batch: int, side: int, device: str) -> tuple[nn.Module, Loss]:
    config = transformers.MobileNetV2Config(depth_multiplier=width)
    return on_images(transformers.MobileNetV2ForImageClassification(config), batch, side, device)


def recurrent(
    layer: type[nn.LSTM | nn.GRU], width: int, batch: int, length: int, device: str
) -> tuple[nn.Module, Loss]:
    core = layer(width, width, num_layers=2, batch_first=True)
    embedding, head = nn.Embedding(256, width), nn.Linear(width, 256)
    tokens = torch.randint(256, (batch, length)).to(device)

    def loss() -> torch.Tensor:
        return F.cross_entropy(head(core(embedding(tokens))[0]).flatten(0, 1), tokens.flatten())

    return nn.ModuleList([embedding, core, head]).to(device), loss


def mlp(width: int, batch: int, device: str) -> tuple[nn.Module, Loss]:
    hidden = (nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    model = nn.Sequential(*hidden, nn.Linear(width, 10)).to(device)
    inputs, labels = torch.randn(batch, width).to(device), torch.randint(10, (batch,)).to(device)
    return model, lambda: F.cross_entropy(model(inputs), labels)


def generation(width: int, layers: int, device: str) -> Step:
    model, prompt = decoder(width, layers).eval().to(device), torch.randint(8000, (1, 8)).to(device)
    return partial(model.generate, prompt, do_sample=False, min_new_tokens=32, max_new_tokens=32)


def trained(name: str, target: float, sizes: tuple[Task, Task], half: Any = None) -> Row:
    return Row(name, target, *(partial(training, task, half) for task in sizes))


LLAMA = (partial(llama, 256, 4, 4, 128), partial(llama, 768, 3, 2, 384))
RESNET = (partial(resnet, 18, 32, 32), partial(resnet, 50, 4, 160))
LSTM, GRU = (
    (partial(recurrent, layer, 128, 16, 50), partial(recurrent, layer, 512, 32, 80))
    for layer in (nn.LSTM, nn.GRU)
)
ROWS = [
    trained("Llama", 0.8, LLAMA),
    trained("Llama, bfloat16 autocast", 1.1, LLAMA, torch.bfloat16),
    trained("Llama, float16 autocast", 1.1, LLAMA, torch.float16),
    trained("BERT", 0.8, (partial(bert, 256, 4, 8, 64), partial(bert, 768, 3, 4, 192))),
    trained("ViT", 0.8, (partial(vit, 192, 6, 8, 128), partial(vit, 768, 3, 4, 224))),
    trained("ResNet", 0.8, RESNET),
    trained("ResNet, float16 autocast", 1.1, RESNET, torch.float16),
    trained("MobileNet", 0.8, (partial(mobilenet, 0.5, 16, 64), partial(mobilenet, 1.0, 8, 160))),
    trained("LSTM", 0.9, LSTM),
    trained("GRU", 0.9, GRU),
    trained("MLP", 0.9, (partial(mlp, 64, 32), partial(mlp, 512, 128))),
    Row("Greedy generation", 0.9, partial(generation, 256, 4), partial(generation, 768, 6)),
]
