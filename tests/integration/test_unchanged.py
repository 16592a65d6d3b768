"""At every level, weights, losses and random state are those of the unprobed run, bit for bit."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from forked import run_ranks
from jobs import Net, batch, column, fingerprint, llama, rank, rows, seeded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import checkpoint

NUM_STEPS = 10
LEVELS = ("step", "module", "op")


def with_levels(names, always_in_full, only_slow=()):
    """Level `op` has the hooks of the other levels too, so for most jobs those are left to the slow suite."""
    cases = []
    for name in names:
        if name in always_in_full:
            cases.append(pytest.param(name, LEVELS, id=f"{name}-all levels"))
            continue
        if name not in only_slow:
            cases.append(pytest.param(name, ("op",), id=f"{name}-op"))
        cases.append(pytest.param(name, LEVELS, id=f"{name}-all levels", marks=pytest.mark.slow))
    return cases


def train_llama(prepare=lambda model: model, autocast=None, scaled=False, same_data=False, **adam):
    model = prepare(llama(attention_dropout=0.1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **adam)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=scaled)
    torch.manual_seed(1 if same_data else 1 + rank())
    losses = []
    for _ in range(NUM_STEPS):
        tokens = torch.randint(0, 64, (2, 8))
        with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
            losses.append(model(input_ids=tokens, labels=tokens).loss)
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        if not adam and not same_data:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return fingerprint(model, losses)


def checkpointed(**options):
    def prepare(model):
        model.activation_checkpointing_enable(options)
        return model

    return prepare


def selective():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor])


LONE_JOBS = {
    "fp32": {},
    "bf16 autocast": {"autocast": torch.bfloat16},
    "scaler": {"autocast": torch.float16, "scaled": True},
    "scaler, fused": {"autocast": torch.float16, "scaled": True, "fused": True},
    "foreach": {"foreach": True},
    "reentrant": {"prepare": checkpointed(use_reentrant=True)},
    "non-reentrant": {"prepare": checkpointed(use_reentrant=False)},
    "selective": {"prepare": checkpointed(use_reentrant=False, context_fn=selective)},
}


def assert_clean_with_all_steps(run):
    assert run.findings == []
    assert column(run, "SELECT DISTINCT step FROM records WHERE role = 'parameter' ORDER BY 1") == list(
        range(NUM_STEPS)
    )


@pytest.mark.parametrize(
    ("name", "levels"), with_levels(LONE_JOBS, [], ["scaler, fused", "foreach", "non-reentrant", "selective"])
)
def test_one_process(record, name, levels):
    job = functools.partial(train_llama, **LONE_JOBS[name])
    expected = job()
    for level in levels:
        run = record(job, level=level)
        assert run.results == [expected], level
        assert_clean_with_all_steps(run)
    if "prepare" in LONE_JOBS[name]:
        assert column(run, "SELECT count(DISTINCT kind) FROM calls WHERE phase = 'recompute'") == [2]
    if "scaled" in LONE_JOBS[name]:
        assert column(run, "SELECT ended_by FROM steps WHERE step IN (0, 9) ORDER BY step") == ["skip", "update"]


def with_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.model.layers, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    return model


def with_tensor_parallel(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, init_device_mesh("cpu", (2,)), plan)
    return model


def train_pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Tanh()))
    stage = PipelineStage(model, rank(), dist.get_world_size(), torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=3, loss_fn=nn.functional.mse_loss)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for step in range(NUM_STEPS):
        optimizer.zero_grad()
        if rank() == 0:
            schedule.step(batch(step))
        else:
            schedule.step(target=batch(step), losses=losses)
        optimizer.step()
    return fingerprint(model, losses)


PARALLEL_JOBS = {
    "ddp": functools.partial(train_llama, nn.parallel.DistributedDataParallel),
    "ddp with bucket views": functools.partial(
        train_llama, functools.partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    ),
    "fsdp2": functools.partial(train_llama, with_fsdp2),
    "tensor parallel": functools.partial(train_llama, with_tensor_parallel, same_data=True),
    "pipeline": train_pipeline,
}


@pytest.mark.parametrize(
    ("name", "levels"), with_levels(PARALLEL_JOBS, [], ["ddp with bucket views", "tensor parallel", "fsdp2"])
)
def test_two_ranks(record_ranks, name, levels):
    expected = run_ranks(PARALLEL_JOBS[name], 2)
    collectives = []
    for level in levels:
        run = record_ranks(PARALLEL_JOBS[name], 2, level=level)
        assert run.results == expected, level
        assert_clean_with_all_steps(run)
        collectives.append(rows(run, "SELECT rank, step, op, input_numels FROM collectives ORDER BY rank, seq"))
        assert rows(run, "SELECT match FROM aligned WHERE num_joined <> num_expected OR completed_ns IS NULL") == []
    assert collectives[0] != []
    assert collectives == [collectives[0]] * len(levels)


def train_compiled(how, backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter, model = CompileCounterWithBackend(backend), seeded(lambda: nn.Sequential(Net(), nn.Dropout(0.1)))
    optimizer = torch.optim.AdamW(model.parameters())
    forward, update = model, optimizer.step
    if how == "model":
        forward = torch.compile(model, backend=counter, fullgraph=True)
    elif how == "part":
        model[0].compile(backend=counter, fullgraph=True)
    elif how == "function":
        forward = torch.compile(lambda x: model(x).relu(), backend=counter, fullgraph=True)
    elif how == "graph break":
        model[0].act.forward = lambda x: (torch._dynamo.graph_break(), x.tanh())[1]
        forward = torch.compile(model, backend=counter)
    else:
        update = torch.compile(lambda: optimizer.step(), backend=counter)
    losses = []
    for step in range(NUM_STEPS):
        losses.append(forward(batch(step)).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        update()
    return fingerprint(model, losses), counter.frame_count, counter.op_count


@pytest.mark.parametrize(
    ("how", "levels"),
    [
        pytest.param("model", LEVELS, id="model-all levels", marks=pytest.mark.slow),
        *with_levels(["part", "function", "graph break", "optimizer"], always_in_full=["graph break"]),
    ],
)
def test_compile_makes_the_same_graphs(record, how, levels):
    backend = "inductor" if how == "model" else "aot_eager"
    job = functools.partial(train_compiled, how, backend)
    expected = job()
    assert expected[1] >= 1
    for level in levels:
        run = record(job, level=level)
        assert run.results == [expected], level
        assert run.ok
        assert column(run, "SELECT count(DISTINCT step) FROM records WHERE role = 'updated'") == [NUM_STEPS]
        assert column(run, "SELECT DISTINCT name FROM records WHERE role = 'updated' AND name LIKE '%fc1.weight'") == [
            "Sequential.0.fc1.weight"
        ]
    assert [finding.where for finding in run.findings] == ["compiled"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_with_fast_paths_and_strided_inputs(record, mode):
    def infer():
        layer = seeded(lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
        linear, x = nn.Linear(64, 48), torch.randn(5, 7, 64).transpose(0, 1)
        with mode():
            return fingerprint(layer, [layer(torch.randn(2, 5, 16)), linear(x)])

    expected = infer()
    for level in LEVELS:
        assert record(infer, level=level).results == [expected], level


def test_function_transforms_and_double_backward(record):
    def job():
        model, x = seeded(), batch(0).requires_grad_()
        per_sample = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        traced = torch.fx.symbolic_trace(model)
        return fingerprint(model, [per_sample, model.fc1.weight.grad, traced(x)])

    expected = job()
    for level in LEVELS:
        assert record(job, level=level).results == [expected], level
