"""Seeded jobs with an overflow of a known operator and cause, for level `auto` and its replay.

Every block has every risky operator, and an input decides which one fails. So all jobs compile to the same graphs.
"""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import fingerprint, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import probe

WIDTH = 12
NUM_BLOCKS = 3
NUM_STEPS = 7
BATCH_SIZE = 4
LAYOUTS = ("one process", "ddp", "fsdp2", "tensor parallel", "pipeline")
# By fault: the value of its control, the operator or node to be named, and the cause.
FAULTS = {
    "log": (-1.0, "aten.log", "data or code"),
    "division": (0.0, "aten.div", "data or code"),
    "derivative": (0.0, "SqrtBackward0", "data or code"),
    "float16": (1e6, "aten._to_copy", "precision"),
    "transient": (0.0, None, "hardware"),
    "transient in backward": (0.0, None, "hardware"),
    "miscompiled": (0.0, None, "compiler"),
    "loss": (0.0, "aten.div", "data or code"),
    "loss derivative": (0.0, "SqrtBackward0", "data or code"),
}
_has_glitched = False


@dataclass(frozen=True)
class Plan:
    seed: int
    layout: str = "one process"
    fault: str | None = None
    rank: int = 0
    step: int = 3
    block: int = 1
    microbatch: int = 0
    sample: int = 2
    num_microbatches: int = 1
    # "whole" or "blocks".
    compiled: str | None = None
    backend: str = "aot_eager"
    # "reentrant" or "plain".
    checkpoints: str | None = None
    autocast: bool = False
    dropout: float = 0.1
    # The loop throws a non-finite update away, and carries on.
    drops: bool = True

    @property
    def num_ranks(self):
        return {"one process": None, "pipeline": NUM_BLOCKS}.get(self.layout, 2)


def make_plan(seed, backend):
    """Every third seed is healthy."""
    choose = random.Random(seed)
    layout = choose.choice(LAYOUTS)
    ways = {"one process": ("whole", "blocks"), "ddp": ("whole", "blocks"), "fsdp2": ("blocks",)}.get(layout, ())
    compiled = choose.choice((None, *ways))
    fault = choose.choice([fault for fault in FAULTS if compiled or fault != "miscompiled"])
    num_microbatches = NUM_BLOCKS if layout == "pipeline" else choose.choice((1, 2))
    block = choose.randrange(NUM_BLOCKS)
    culprit = 0 if layout == "one process" else choose.randrange(2)
    if layout == "pipeline":
        culprit = NUM_BLOCKS - 1 if fault.startswith("loss") else block
    return Plan(
        seed=seed,
        layout=layout,
        fault=fault if seed % 3 else None,
        rank=culprit,
        step=choose.randrange(NUM_STEPS - 1),
        block=block,
        microbatch=choose.randrange(num_microbatches),
        sample=choose.randrange(BATCH_SIZE),
        num_microbatches=num_microbatches,
        compiled=compiled,
        backend=backend,
        checkpoints=None if compiled else choose.choice((None, None, "reentrant", "plain")),
        autocast=not compiled and choose.random() < 0.3,
        drops=choose.random() < 0.5,
    )


@torch.library.custom_op("overflow_injection::glitch", mutates_args=())
def glitch(x: torch.Tensor, control: torch.Tensor, backward_control: torch.Tensor) -> torch.Tensor:
    """Spoils one element, once in a process's life."""
    global _has_glitched
    result = x.clone()
    if not _has_glitched and not control.all():
        _has_glitched = True
        result[0, 0] = torch.nan
    return result


glitch.register_fake(lambda x, *_: torch.empty_like(x))
glitch.register_autograd(
    lambda context, gradient: (glitch(gradient, *context.saved_tensors * 2), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[2]),
)


@torch.library.custom_op("overflow_injection::stored", mutates_args=())
def stored(x: torch.Tensor) -> torch.Tensor:
    """Inductor keeps a float16 value in float32 unless it has to store it, and then nothing overflows."""
    return x.clone()


stored.register_fake(torch.empty_like)


class Gate(nn.Module):
    def forward(self, x, controls):
        control = dict(zip(FAULTS, controls.split(1, -1), strict=True))
        x = x + torch.log(control["log"])
        x = x / control["division"]
        x = x + ((x.square() + 1) * control["derivative"]).sqrt()
        x = x + (stored(control["float16"].half()) - 1)
        if torch.compiler.is_compiling():
            x = x / control["miscompiled"]
        return glitch(x, control["transient"], control["transient in backward"])


class Block(nn.Module):
    def __init__(self, plan):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.gate = Gate()
        self.dropout = nn.Dropout(plan.dropout)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, controls):
        return x + self.down(self.dropout(self.gate(self.up(self.norm(x)), controls)))


class Model(nn.Module):
    def __init__(self, plan, indices):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block(plan) for index in indices})
        self.checkpoints = plan.checkpoints

    def forward(self, x, controls):
        x = self.stem(x)
        for index, block in self.blocks.items():
            arguments = (x, controls[:, int(index)])
            if self.checkpoints:
                x = checkpoint(block, *arguments, use_reentrant=self.checkpoints == "reentrant")
            else:
                x = block(*arguments)
        return x.float()


def loss_of(output, controls):
    control = dict(zip(FAULTS, controls[:, 0].unbind(-1), strict=True))
    distances = ((output.square().sum(-1) + 1) * control["loss derivative"]).sqrt()
    return (distances / control["loss"]).mean()


def _prepare(model, plan):
    if plan.compiled == "blocks":
        for block in model.blocks.values():
            block.compile(backend=plan.backend)
    if plan.layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif plan.layout == "fsdp2":
        mesh = init_device_mesh("cpu", (plan.num_ranks,))
        for part in (*model.blocks.values(), model):
            torch.distributed.fsdp.fully_shard(part, mesh=mesh)
    elif plan.layout == "tensor parallel":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (plan.num_ranks,))
        for block in model.blocks.values():
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return torch.compile(model, backend=plan.backend) if plan.compiled == "whole" else model


def _pipeline_step(model, plan):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    example = torch.ones(BATCH_SIZE, WIDTH, requires_grad=True)
    stage = PipelineStage(model, rank(), plan.num_ranks, example.device, example, example)
    schedule = ScheduleGPipe(stage, n_microbatches=plan.num_microbatches, loss_fn=loss_of)

    def run(x, controls):
        inputs = [x.flatten(0, 1).requires_grad_()] if rank() == 0 else []
        controls = controls.flatten(0, 1)
        with torch.autocast("cpu", enabled=plan.autocast, cache_enabled=False):
            schedule.step(*inputs, controls=controls, target=controls if rank() == plan.num_ranks - 1 else None)

    return run


def _accumulating_step(model, plan):
    def run(x, controls):
        for inputs, own_controls in zip(x, controls, strict=True):
            with torch.autocast("cpu", enabled=plan.autocast):
                output = model(inputs, own_controls)
            loss_of(output, own_controls).backward()

    return run


def _are_gradients_finite(model):
    gradients = [getattr(parameter.grad, "_local_tensor", parameter.grad) for parameter in model.parameters()]
    num_bad = sum((~gradient.isfinite()).sum() for gradient in gradients)
    if dist.is_initialized():
        dist.all_reduce(num_bad)
    return not num_bad


def train(plan):
    """Returns the bits of the weights and of the random state, and the number of compiled graphs."""
    global _has_glitched
    _has_glitched = False
    torch.compiler.reset()
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.manual_seed(plan.seed)
    model = Model(plan, [rank()] if plan.layout == "pipeline" else range(NUM_BLOCKS))
    make_step = _pipeline_step if plan.layout == "pipeline" else _accumulating_step
    run_step = make_step(_prepare(model, plan), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    data = torch.Generator().manual_seed(plan.seed + (rank() if plan.layout in ("ddp", "fsdp2") else 0))
    for step in range(NUM_STEPS):
        x = torch.randn(plan.num_microbatches, BATCH_SIZE, WIDTH, generator=data)
        controls = torch.ones(plan.num_microbatches, BATCH_SIZE, NUM_BLOCKS, len(FAULTS))
        if plan.fault and (step, rank()) == (plan.step, plan.rank):
            block = 0 if plan.fault.startswith("loss") else plan.block
            controls[plan.microbatch, plan.sample, block, list(FAULTS).index(plan.fault)] = FAULTS[plan.fault][0]
        run_step(x, controls)
        if not plan.drops or _are_gradients_finite(model):
            optimizer.step()
        optimizer.zero_grad()
    return fingerprint(model, []), torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs_before


def run_plan(plan, folder=None, **options):
    return run_ranks(lambda: train(plan), plan.num_ranks, folder, **options)


def score(plan, run):
    """Whether the first finding has the right rank, step and block, and whether it has the operator and the cause."""
    alarms = [finding for finding in run.findings if finding.severity != "info" and finding.where != "compiled"]
    alarms = [finding for finding in alarms if finding.kind not in ("hang", "straggler")]
    if plan.fault is None or not alarms:
        return (plan.fault is None and not alarms,) * 2
    first = alarms[0]
    _, operator, cause = FAULTS[plan.fault]
    is_dated = (first.kind, first.step, first.ranks) == ("overflow", plan.step, [plan.rank])
    place = "loss_of" if plan.fault.startswith("loss") else f"blocks.{plan.block}"
    has_cause = first.evidence.get("replay", {}).get("cause") == cause
    return is_dated and place in first.where, is_dated and has_cause and (operator or "") in first.where


def judge(plan, folder, level="auto", manner=None):
    run_plan(plan, folder, level=level, manner=manner)
    run = probe.open(folder)
    return *score(plan, run), run
