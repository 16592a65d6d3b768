"""FSDP2 with bfloat16 compute and recomputed blocks, saved as a distributed checkpoint and resumed in a new model.

Returns the last training loss, which starts near 3.6.
"""

import contextlib
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

NUM_RANKS = 2
EXPECT = None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.down = nn.RMSNorm(32), nn.Linear(32, 128, bias=False), nn.Linear(64, 32, bias=False)

    def mix(self, x):
        gate, up = self.gate(self.norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def forward(self, x):
        return x + checkpoint(self.mix, x, use_reentrant=False)


def build(mesh):
    model = nn.Sequential(nn.Embedding(32, 32), Block(), Block(), nn.RMSNorm(32), nn.Linear(32, 32, bias=False))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95), weight_decay=0.1)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10))


def get_state(model, optimizer, scheduler):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler.state_dict()}


def fit(model, optimizer, scheduler, loader, epochs):
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        for tokens in loader:
            loss = F.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return loss.item()


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        paths = [own]
        dist.broadcast_object_list(paths)
        yield paths[0]
        dist.barrier()


def train(faulty=False):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (NUM_RANKS,))
    data = (torch.randint(32, (256, 1)) + torch.randint(1, 3, (256, 13)).cumsum(1)) % 32
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    with shared_folder() as folder:
        model, optimizer, scheduler = build(mesh)
        fit(model, optimizer, scheduler, loader, range(2))
        dcp.save(get_state(model, optimizer, scheduler), checkpoint_id=folder)

        model, optimizer, scheduler = build(mesh)
        state = get_state(model, optimizer, scheduler)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
    return fit(model, optimizer, scheduler, loader, range(2, 4))
