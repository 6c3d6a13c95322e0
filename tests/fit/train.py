import sys

import torch
from torch import nn

# Each of its two weights takes 256 MiB, and each row of the batch 32 KiB.
model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(2))).cuda()
optimizer = torch.optim.Adam(model.parameters(), fused=True)
while True:
    x = torch.randn(int(sys.argv[1]), 8192, device="cuda")
    loss = model(x).sum()  # </script><b>
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    x[:1024][x[:1024] > 0]
    del x
