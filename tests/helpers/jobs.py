"""Small models and loops that many tests share."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 4
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(use_cache=False, **sizes | changes))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def batch(step, *, seed=None):
    return torch.randn(6, 8, generator=torch.Generator().manual_seed(1000 * (rank() if seed is None else seed) + step))


def seeded(make=Net):
    torch.manual_seed(0)
    return make()


def loop(model=None, num_steps=3, *, optimizer=None, before=None, after_backward=None, data=batch):
    """`before(step)` and `after_backward(step)` plant faults. Returns the model."""
    model = seeded() if model is None else model
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(num_steps):
        if before:
            before(step)
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        if after_backward:
            after_backward(step)
        optimizer.step()
    return model


def average_gradients(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


def fingerprint(model, losses):
    """The bits of the weights, the losses and the random state."""
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *losses, torch.get_rng_state()):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        digest.update(bytes(local.detach().contiguous().flatten().view(torch.uint8).tolist()))
    return digest.hexdigest()


def rows(run, query):
    return [tuple(row.values()) for row in run.sql(query).to_pylist()]


def column(run, query):
    return [row[0] for row in rows(run, query)]


def only_error(run):
    errors = [finding for finding in run.findings if finding.severity == "error"]
    assert len(errors) == 1, str(run)
    return errors[0]


def verdict(run):
    error = only_error(run)
    return error.kind, error.step, error.ranks
