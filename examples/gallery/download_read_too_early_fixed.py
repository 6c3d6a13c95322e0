"""The host waits for the copy."""

import torch

losses = torch.ones(8, device="cuda")
on_host = losses.to("cpu", non_blocking=True)
torch.cuda.current_stream().synchronize()
print(on_host.tolist())
