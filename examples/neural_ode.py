"""Learns a pendulum's dynamics from its swings, through every step of a Runge-Kutta solver."""

import torch
from torch import nn

from torch_mydev.autograd import scan

STEPS, DT = 30, 0.1
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"


def solve(field, start):
    """Gives the state after each step. Backward holds about log2(STEPS) of them."""

    def step(y, _):
        k1 = field(y)
        k2 = field(y + DT / 2 * k1)
        k3 = field(y + DT / 2 * k2)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + DT * k3))
        return y, y

    return scan(step, start, length=STEPS)[1]


def pendulum(y):
    angle, speed = y.unbind(-1)
    return torch.stack([speed, -angle.sin() - 0.1 * speed], -1)


torch.manual_seed(0)
starts, unseen = (2 * torch.rand(2, 128, 2) - 1).to(device)
with torch.no_grad():
    swings = solve(pendulum, starts)

field = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.Adam(field.parameters(), lr=0.02, betas=(0.7, 0.99))
for _ in range(25):
    optimizer.zero_grad()
    (solve(field, starts) - swings).square().mean().backward()
    optimizer.step()

with torch.no_grad():
    truth = solve(pendulum, unseen)
    print(f"error on new swings: {(solve(field, unseen) - truth).norm() / truth.norm():.0%}")
