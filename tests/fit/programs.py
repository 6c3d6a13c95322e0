"""Prints the peaks of small CUDA programs, each with tensors that a dry run has no bytes for."""

import gc
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def train(model, loss_of, optimizer=torch.optim.AdamW, half=None, **options):
    optimizer = optimizer(model.parameters(), lr=1e-3, **options)
    scaler = torch.amp.GradScaler("cuda", init_scale=1, enabled=half == torch.half)
    for _ in range(2):
        with torch.autocast("cuda", half, enabled=half is not None):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def layers():
    return nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 300)).cuda()


def regression():
    train(layers(), lambda m: F.mse_loss(m(randn(1000, 64)), randn(1000, 300)), fused=True)


def scaled():
    labels = torch.randint(300, (1000,)).cuda()
    train(layers(), lambda m: F.cross_entropy(m(randn(1000, 64)), labels), half=torch.half)


def checkpointed():
    def loss_of(model):
        return checkpoint(model, randn(1000, 64), use_reentrant=False).sum()

    train(layers(), loss_of, torch.optim.SGD, momentum=0.9)


def masked():
    keep = (torch.arange(1000) % 3 == 0).cuda()
    train(layers(), lambda m: m(randn(1000, 64))[keep].topk(5).values.mean(), foreach=False)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 1024, batch_first=True, dtype=torch.bfloat16)
    train(layer.cuda(), lambda m: m(randn(4, 160, 64, dtype=torch.bfloat16)).float().mean())


def convolutions():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2))
    train(model.cuda(), lambda m: m(randn(8, 3, 80, 80)).float().mean(), half=torch.bfloat16)
    train(model.eval(), lambda m: m(randn(16, 3, 80, 80)).mean())


def recurrent():
    train(nn.LSTM(16, 64).cuda(), lambda m: m(randn(20, 256, 16))[0].mean())


def language_model():
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=5000, **sizes, **heads)
    model, ids = transformers.LlamaForCausalLM(config).cuda(), torch.randint(99, (2, 64)).cuda()
    train(model, lambda m: m(ids, labels=ids).loss, half=torch.bfloat16)
    model.eval().generate(ids, min_new_tokens=3, max_new_tokens=3, do_sample=True, pad_token_id=0)


ALL = regression, scaled, checkpointed, masked, encoder, convolutions, recurrent, language_model

if __name__ == "__main__":
    peaks = {}
    for program in ALL:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        program()
        peaks[program.__name__] = (
            torch.cuda.max_memory_allocated(),
            torch.cuda.max_memory_reserved(),
        )
    json.dump(peaks, sys.stdout)
