"""Full AdamW training of Llama 3 8B on 4,096 tokens: `mydev fit --gpu a100 train_llama.py`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
model = LlamaForCausalLM(config).bfloat16().cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(10_000):
    tokens = torch.randint(config.vocab_size, (1, 4096)).cuda()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
