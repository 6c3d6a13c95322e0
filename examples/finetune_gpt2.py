"""Fine-tunes distilgpt2 on the device and on the CPU, and compares losses and generated text.

Needs `pip install transformers`, and downloads the model (350 MB) on first use.
The two runs round differently, so their texts part where two tokens tie to within about 1e-3.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_mydev  # noqa: F401

MODEL = "distilbert/distilgpt2"
PROMPT = "A virtual accelerator"
TEXTS = [
    "A virtual accelerator runs the code that you wrote for a GPU, on a laptop.",
    "It keeps its tensors apart from the host's, and complains when a program mixes them.",
    "A driver gives it memory, copies, streams and events.",
    "Every op that has no kernel of its own crosses a bridge to the CPU.",
]


def fine_tune(device: str, steps: int) -> tuple[list[float], str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    # Eval mode turns dropout off: like CUDA, the device draws other numbers than the CPU.
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for _ in range(steps):
        loss = model(**batch, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    tokens = model.generate(
        **prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    return losses, tokenizer.decode(tokens[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    steps = parser.parse_args().steps

    losses, text = fine_tune("mydev", steps)
    cpu_losses, cpu_text = fine_tune("cpu", steps)
    pairs = list(zip(losses, cpu_losses, strict=True))
    print("step     mydev       cpu")
    for step, (loss, cpu_loss) in enumerate(pairs, 1):
        print(f"{step:4}{loss:10.5f}{cpu_loss:10.5f}")
    print(f"mydev: {text!r}\ncpu:   {cpu_text!r}")
    return 0 if text == cpu_text and all(abs(a - b) <= 1e-3 for a, b in pairs) else 1


if __name__ == "__main__":
    sys.exit(main())
