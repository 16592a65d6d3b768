"""Reptile: the model takes a few SGD steps on each task, and is then moved part of the way back.

Returns the error on new tasks after adaptation, as a share of the untrained model's.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

NUM_RANKS = 1
EXPECT = None
ITERATIONS, INNER_STEPS = 45, 5


def sample_task(shared):
    weights = shared + 0.3 * torch.randn_like(shared)
    x = torch.randn(2, 20, 8)
    y = (x @ weights).tanh()
    return (x[0], y[0]), (x[1], y[1])


def adapt(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(INNER_STEPS):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


def evaluate(model, tasks):
    start, total = copy.deepcopy(model.state_dict()), 0
    for support, (x, y) in tasks:
        adapt(model, *support)
        with torch.no_grad():
            total += F.mse_loss(model(x), y).item()
        model.load_state_dict(start)
    return total / len(tasks)


def train(faulty=False):
    torch.manual_seed(0)
    shared = torch.randn(8, 3)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
    held_out = [sample_task(shared) for _ in range(3)]
    errors = [evaluate(model, held_out)]
    for iteration in range(ITERATIONS):
        before = copy.deepcopy(model.state_dict())
        adapt(model, *sample_task(shared)[0])
        rate = 0.5 * (1 - iteration / ITERATIONS)
        model.load_state_dict({name: before[name].lerp(after, rate) for name, after in model.state_dict().items()})
        if iteration % 15 == 14:
            errors.append(evaluate(model, held_out))
    return errors[-1] / errors[0]
