"""A physics-informed network for a Poisson equation on fixed collocation points: Adam first, and then L-BFGS.

Returns the relative error against the exact solution, which starts near 1.
"""

import torch
from torch import nn

NUM_RANKS = 1
EXPECT = None


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def train(faulty=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))
    interior = torch.linspace(-1, 1, 64)[:, None].requires_grad_()
    boundary = torch.tensor([[-1.0], [1.0]])
    source = torch.pi**2 * torch.sin(torch.pi * interior.detach())

    def closure():
        optimizer.zero_grad()
        residual = derivative(derivative(model(interior), interior), interior) + source
        loss = residual.square().mean() + 10 * model(boundary).square().mean()
        loss.backward()
        return loss

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(100):
        closure()
        optimizer.step()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10, history_size=20, line_search_fn="strong_wolfe")
    for _ in range(25):
        optimizer.step(closure)

    grid = torch.linspace(-1, 1, 200)[:, None]
    exact = torch.sin(torch.pi * grid)
    with torch.no_grad():
        return (torch.dist(model(grid), exact) / exact.norm()).item()
