"""Whole models. Each sets itself up, and returns the work whose peak counts.

Only nanogpt() is plain torch; the others need transformers, and some peft.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Work = Callable[[], object]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(768, bias=False) for _ in range(2))
        sizes = (768, 3 * 768), (768, 768), (768, 4 * 768), (4 * 768, 768)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)
        self.mask = nn.Buffer(torch.ones(1024, 1024).tril())

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (12, 64)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2))
        weights = (q @ k.mT / math.sqrt(64)).masked_fill(self.mask == 0, -torch.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.norms[0](x))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def nanogpt(batch: int) -> Work:
    """GPT-2 small under autocast, with its attention written out, and accumulated gradients."""
    words, places = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
    body = nn.Sequential(*(_Block() for _ in range(12)), nn.LayerNorm(768, bias=False))
    optimizer = torch.optim.AdamW(nn.ModuleList([words, places, body]).cuda().parameters())
    x, y = (torch.randint(50304, (batch, 1024), device="cuda") for _ in range(2))

    def forward() -> Tensor:
        h = body(words(x) + places(torch.arange(1024, device="cuda")))
        return F.cross_entropy(F.linear(h, words.weight).flatten(0, 1), y.flatten())

    def run() -> None:
        for _ in range(2):
            for _ in range(2):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = forward()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


def _model(kind: str, **sizes: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()


def _with_lora(model: Any, **options: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def _qwen35(has_lora: bool, checkpoints: bool) -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    model = _model("qwen3_5_text", **sizes, **heads, tie_word_embeddings=True, use_cache=False)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return _with_lora(model, r=8, target_modules="all-linear") if has_lora else model


def _one_step(model: Any, length: int) -> Work:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)
    ids = torch.randint(1000, (1, length), device="cuda")

    def run() -> None:
        outputs = model.train()(input_ids=ids, labels=ids)
        outputs.loss.backward()
        optimizer.step()

    return run


def qwen35_full(length: int) -> Work:
    return _one_step(_qwen35(has_lora=False, checkpoints=False), length)


def qwen35_checkpointed(length: int) -> Work:
    return _one_step(_qwen35(has_lora=False, checkpoints=True), length)


def qwen35_lora(length: int) -> Work:
    return _one_step(_qwen35(has_lora=True, checkpoints=False), length)


def qwen35_lora_checkpointed(length: int) -> Work:
    return _one_step(_qwen35(has_lora=True, checkpoints=True), length)


def qwen35_lora_fsdp2(length: int) -> Work:
    """It needs ranks, as torchrun starts them."""
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    model = _qwen35(has_lora=True, checkpoints=False)
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, reshard_after_forward=True)
    return _one_step(model, length)


def qwen3_8b_decode(length: int) -> Work:
    """A prompt, and then one token with the cache."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    model = _model("qwen3", **sizes, num_attention_heads=32, num_key_value_heads=8).eval()
    ids = torch.randint(1000, (1, length), device="cuda")

    @torch.inference_mode()
    def run() -> None:
        first = model(ids, attention_mask=torch.ones_like(ids))
        model(ids[:, :1], past_key_values=first.past_key_values)

    return run


def _llama_3b(length: int, **lora: Any) -> Work:
    """As in peft's comparison of methods: batches of 4 whose lengths fall from the longest."""
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
    model = _model("llama", **sizes, **heads, vocab_size=128256, tie_word_embeddings=True)
    model = _with_lora(model, **lora) if lora else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def run() -> None:
        for step in range(30):
            ids = torch.randint(1000, (4, length // (1 + step % 10)), device="cuda")
            mask = torch.ones_like(ids)
            mask[1:, -3:] = 0
            optimizer.zero_grad()
            outputs = model.train()(input_ids=ids, attention_mask=mask, labels=ids)
            outputs.loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step % 10 == 9:
                torch.cuda.empty_cache()

    return run


def llama_3b_full(length: int) -> Work:
    return _llama_3b(length)


def llama_3b_lora(length: int) -> Work:
    return _llama_3b(length, r=32, target_modules=["q_proj", "v_proj"])


def large_tensors(billions: int) -> Work:
    x = torch.rand(billions * 10**9, device="cuda", requires_grad=True)
    return lambda: (y := x / 2, y + 10)
