"""Seeded jobs in four parallel layouts, with a fault planted at random: its kind, rank, step and module."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from forked import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import probe

WIDTH, NUM_BLOCKS, NUM_STEPS = 12, 4, 5
_OVERFLOWS = ("nan output", "inf output", "nan gradient", "nan weight")
_STUCK = ("extra collective", "early return", "exception")
_DIVERGENCES = ("flipped bit", "learning rate", "skipped update")
FAULTS = {
    "ddp": (*_OVERFLOWS, "nan input", *_DIVERGENCES, *_STUCK, "reduce op"),
    "fsdp2": (*_OVERFLOWS, "nan input", *_STUCK, "reduce op"),
    "tensor parallel": (*_OVERFLOWS, *_DIVERGENCES, *_STUCK, "reduce op"),
    "pipeline": (*_OVERFLOWS, "early return", "exception"),
}
_KINDS = {
    **dict.fromkeys((*_OVERFLOWS, "nan input"), ("overflow",)),
    **dict.fromkeys(_DIVERGENCES, ("divergence",)),
    **dict.fromkeys(("extra collective", "early return", "reduce op"), ("hang", "collective_mismatch")),
    "exception": ("crash",),
}


@dataclass(frozen=True)
class Plan:
    seed: int
    layout: str
    num_ranks: int
    level: str
    optimizer: str
    has_mask: bool
    clips: bool
    checkpoints: bool
    fault: str | None
    rank: int
    step: int
    block: int
    layer: str

    @property
    def module(self):
        return f"blocks.{self.block}.{self.layer}"


def make_plan(seed):
    """Even seeds are healthy."""
    choose = random.Random(seed)
    layout = list(FAULTS)[seed // 2 % len(FAULTS)]
    num_ranks = NUM_BLOCKS if layout == "pipeline" else choose.choice((3, 4))
    fault = choose.choice(FAULTS[layout]) if seed % 2 else None
    rank = choose.randrange(num_ranks)
    # Under tensor parallelism only the norms are replicas.
    layers = ("norm",) if layout == "tensor parallel" and fault == "flipped bit" else ("norm", "up", "down")
    block = rank if layout == "pipeline" else choose.randrange(NUM_BLOCKS)
    # No parameter lies before the first norm, so a NaN in its input's gradient would harm nothing.
    layers = ("up", "down") if (fault, block) == ("nan gradient", 0) else layers
    return Plan(
        seed,
        layout,
        num_ranks,
        level=choose.choice(("module", "module", "op")),
        optimizer=choose.choice(("SGD", "AdamW")),
        has_mask=choose.random() < 0.5,
        clips=layout in ("ddp", "fsdp2") and choose.random() < 0.5,
        checkpoints=layout == "ddp" and choose.random() < 0.3,
        fault=fault,
        rank=rank,
        step=choose.randrange(1 if fault in ("flipped bit", "early return") else 0, NUM_STEPS - 1),
        block=block,
        layer=choose.choice(layers),
    )


class Mask(nn.Module):
    def forward(self, scores):
        return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)


class Block(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.mask = Mask() if plan.has_mask else None

    def forward(self, x):
        if self.mask:
            x = self.mask(x @ x.T / WIDTH).softmax(-1) @ x
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, plan, indices):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleDict({str(index): Block(plan) for index in indices}), plan.checkpoints

    def forward(self, x):
        for block in self.blocks.values():
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x


def _local(tensor):
    return tensor._local_tensor if hasattr(tensor, "_local_tensor") else tensor


class Spoil(torch.autograd.Function):
    """Writes a value into one element of the result or of the gradient."""

    @staticmethod
    def forward(context, x, forward_value, backward_value):
        context.value = backward_value
        return _spoiled(x, forward_value)

    @staticmethod
    def backward(context, gradient):
        return _spoiled(gradient, context.value), None, None


def _spoiled(tensor, value):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if value is not None:
        _local(tensor).view(-1)[1:2].mul_(value)
    return tensor


def _parallelise(model, plan):
    mesh = init_device_mesh("cpu", (plan.num_ranks,))
    if plan.layout == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.002)
    if plan.layout == "fsdp2":
        for part in (*model.blocks.values(), model):
            torch.distributed.fsdp.fully_shard(part, mesh=mesh)
    elif plan.layout == "tensor parallel":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in model.blocks.values():
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def train(plan):
    rank, step = dist.get_rank(), None

    def strikes(fault):
        return (plan.fault, plan.rank, plan.step) == (fault, rank, step)

    torch.manual_seed(plan.seed)
    model = Model(plan, [rank] if plan.layout == "pipeline" else range(NUM_BLOCKS))
    target = model.get_submodule(plan.module) if str(plan.block) in model.blocks else nn.Identity()
    sound_forward = target.forward

    def forward(x):
        if strikes("exception"):
            raise ValueError("planted")
        value = torch.nan if strikes("nan output") else torch.inf if strikes("inf output") else None
        return Spoil.apply(
            sound_forward(Spoil.apply(x, None, torch.nan if strikes("nan gradient") else None)), value, None
        )

    target.forward = forward
    wrapped = _parallelise(model, plan)
    optimizer = getattr(torch.optim, plan.optimizer)(model.parameters(), lr=0.01, foreach=False)
    if plan.layout == "pipeline":
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        example = torch.ones(3, WIDTH, requires_grad=True)
        stage = PipelineStage(model, rank, plan.num_ranks, example.device, example, example)
        schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=nn.functional.mse_loss)
    data = torch.Generator().manual_seed(plan.seed + (rank if plan.layout in ("ddp", "fsdp2") else 0))
    for step in range(NUM_STEPS):  # noqa: B007
        x, y = torch.randn(2, 6, WIDTH, generator=data)
        if strikes("early return"):
            return
        if strikes("extra collective"):
            dist.barrier()
        if strikes("nan input"):
            x[2, 3] = torch.nan
        if strikes("nan weight"):
            _local(target.weight.data).view(-1)[0] = torch.nan
        if strikes("flipped bit"):
            target.weight.data.view(torch.int32).view(-1)[0] ^= 1 << 3
        if strikes("learning rate"):
            optimizer.param_groups[0]["lr"] /= 2
        optimizer.zero_grad()
        if plan.layout == "pipeline":
            schedule.step(*[x.requires_grad_()] * (rank == 0), target=y if rank == plan.num_ranks - 1 else None)
        else:
            loss = nn.functional.mse_loss(wrapped(x.requires_grad_()), y)
            loss.backward()
            dist.all_reduce(loss.detach().clone(), dist.ReduceOp.MAX if strikes("reduce op") else dist.ReduceOp.SUM)
        if plan.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if not strikes("skipped update"):
            optimizer.step()


def judge(plan, folder, manner=None):
    """Run the plan. Returns what is wrong with the verdict, or None, and the run."""
    results = run_ranks(lambda: train(plan), plan.num_ranks, folder, may_fail=True, manner=manner, level=plan.level)
    run = probe.open(folder)
    if plan.fault is None:
        assert not any(results), results
        return (None if run.ok else "false alarm"), run
    if run.ok:
        return "missed", run
    first = run.findings[0]
    if first.kind not in _KINDS[plan.fault] or (first.step, first.ranks) != (plan.step, [plan.rank]):
        return "wrong kind, step or rank", run
    has_module = plan.fault in (*_OVERFLOWS, "flipped bit", "exception")
    return ("wrong module" if has_module and plan.module not in first.where else None), run
