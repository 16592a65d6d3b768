"""Second-order MAML on sine waves, with a functional inner loop and one backward pass for each task.

Returns the error on new tasks after adaptation, as a share of the untrained model's.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

NUM_RANKS = 1
EXPECT = None
TASKS = 4


def sample_task():
    amplitude, phase = 0.5 + 2.5 * torch.rand(()), torch.pi * torch.rand(())
    x = 6 * torch.rand(2, 10, 1) - 3
    y = amplitude * torch.sin(x + phase)
    return (x[0], y[0]), (x[1], y[1])


def query_loss(model, support, query, second_order):
    fast = dict(model.named_parameters())
    for _ in range(2):
        loss = F.mse_loss(functional_call(model, fast, support[0]), support[1])
        gradients = torch.autograd.grad(loss, list(fast.values()), create_graph=second_order)
        fast = {name: p - 0.02 * g for (name, p), g in zip(fast.items(), gradients, strict=True)}
    return F.mse_loss(functional_call(model, fast, query[0]), query[1])


def evaluate(model, tasks):
    return sum(query_loss(model, *task, second_order=False).item() for task in tasks) / len(tasks)


def train(faulty=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    held_out = [sample_task() for _ in range(16)]
    errors = [evaluate(model, held_out)]
    for step in range(120):
        optimizer.zero_grad()
        for _ in range(TASKS):
            query_loss(model, *sample_task(), second_order=True).backward()
        for p in model.parameters():
            p.grad.mul_(1 / TASKS)
        optimizer.step()
        if step % 40 == 39:
            errors.append(evaluate(model, held_out))
    return errors[-1] / errors[0]
