"""A script that was written for msprobe. Only its import line has changed:

    python examples/from_msprobe.py
    probe check probe-runs/dump_path

`probe check` reads the dumps that msprobe itself wrote, too.
"""

import torch
from torch import nn

from probe.msprobe import PrecisionDebugger, seed_all  # was: from msprobe.pytorch import ...


class Normalise(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)


seed_all()
debugger = PrecisionDebugger(task="statistics", dump_path="probe-runs/dump_path", level="mix")
model = nn.Sequential(nn.Linear(32, 64, bias=False), Normalise(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    x = torch.randn(16, 32)
    if step == 1:
        x[-1] = 0  # padding
    debugger.start(model)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    debugger.stop()
    debugger.step()
