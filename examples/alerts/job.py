"""The training of the examples in this folder. Its batch in step 30 has a NaN."""

import time

import torch


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(40):
        x = torch.randn(16, 8)
        if step == 30:
            x[3, 0] = torch.nan
        (model(x) - x[:, 1:2]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)
