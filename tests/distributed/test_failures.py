import os
import subprocess
import sys

import pytest

from support import ROOT
from support.ranks import LOOPBACK, free_port

RANK = """
import os, sys, time
from datetime import timedelta
import torch, torch.distributed as dist, torch_mydev

dist.init_process_group()
impatient = dist.new_group(timeout=timedelta(seconds=5))
x = torch.ones(4, device="mydev")
dist.all_reduce(x)
if dist.get_rank() == 1:
    os._exit(3) if sys.argv[1] == "dies" else sys.stdin.read()
    sys.exit(3)

for wait in (lambda work: work.wait(), lambda work: work.get_future().wait()):
    try:
        wait(dist.all_reduce(x, group=impatient, async_op=True))
    except RuntimeError:
        print("raised")
print((torch.ones(2, device="mydev") * 2).tolist())
"""


# torchrun would end the other ranks itself, so these start without it.
@pytest.mark.parametrize(("fate", "size"), [("dies", 2), ("dies", 4), ("hangs", 2)])
def test_a_lost_rank_gives_the_others_an_error(fate, size):
    job = os.environ | LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, fate],
            env=job | {"RANK": str(rank)},
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        for rank in (ranks[0], *ranks[2:]):
            assert rank.communicate(timeout=120)[0] == "raised\nraised\n[2.0, 2.0]\n"
            assert rank.returncode == 0
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
