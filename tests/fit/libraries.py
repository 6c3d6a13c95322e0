"""Programs of a size that people rent GPUs for, as one of four ranks. Prints what they hold."""

import json
import sys

import peft
import torch
import transformers
from torch.distributed.fsdp import fully_shard

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2}
config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **SIZES)
ids = torch.randint(5, 1000, (1, 256))
torch.distributed.init_process_group("nccl")
found = {"backend": torch.distributed.get_backend()}

torch.nn.SyncBatchNorm(8).cuda()(torch.randn(4, 8, 300, 300, device="cuda")).sum().backward()

model = transformers.LlamaForCausalLM(config).cuda()
found["weights"] = sum(p.nbytes for p in model.parameters())
for beams in (1, 2):
    tokens = model.generate(ids.cuda(), max_new_tokens=4, num_beams=beams, pad_token_id=0)
    found[f"length with {beams} beams"] = tokens.size(1)

for module in (*model.model.layers, model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
model(ids, labels=ids).loss.backward()
optimizer.step()
found["sharded"] = torch.cuda.memory_allocated()
json.dump(found, sys.stdout)
print()

model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig())
model.gradient_checkpointing_enable()
options = {"bf16": True, "per_device_train_batch_size": 1, "ddp_find_unused_parameters": False}
arguments = transformers.TrainingArguments("out", report_to=[], max_steps=2, **options)
data = [{"input_ids": ids[0], "labels": ids[0]}] * 8
transformers.Trainer(model, arguments, train_dataset=data).train()
