"""Real jobs in every parallel layout, compared with one process and with each other."""

import functools

import pytest
import torch
import torch.distributed as dist
from comparisons import cause, only_error, open_without_hook_failures, problems, rows
from forked import run_ranks
from jobs import batch, loop, rank, seeded
from reference_pairs import ACT, by_hand, ddp, fsdp, inject, own_shard, tensor_parallel, train
from torch import nn

import probe

SHARDS = {"*.gate_proj.weight": 0, "*.up_proj.weight": 0, "*.down_proj.weight": 1}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with probe.attach(folder := tmp_path_factory.mktemp("reference")):
        train()
    return folder


@pytest.fixture(scope="module")
def record_jobs(tmp_path_factory):
    """Records several jobs as one run each. They share their processes, whose start takes longer than a job."""

    def record_jobs(num_ranks, *jobs, **capture):
        folders = [tmp_path_factory.mktemp("run") for _ in jobs]

        def run_all():
            for job, folder in zip(jobs, folders, strict=True):
                with probe.attach(folder, **capture):
                    job()

        run_ranks(run_all, num_ranks)
        return [open_without_hook_failures(folder) for folder in folders]

    return record_jobs


def one_step(*changes, **options):
    """A job that is long enough for a fault in step 0."""
    return functools.partial(train, *changes, num_steps=1, **options)


def two_axes():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parts = (functools.partial(tensor_parallel, mesh=mesh["tensor"]), functools.partial(fsdp, mesh=mesh["data"]))
    train(*parts, shard=(rank() // 2, 2))


def sequence_parallel(model):
    from torch.distributed.tensor import Shard, parallel

    for number in range(2):
        mlp = f"model.layers.{number}.mlp"
        style = parallel.SequenceParallel(use_local_output=True)
        norm = model.model.layers[number].post_attention_layernorm
        norm.register_forward_pre_hook(lambda _, args: Scattered.apply(args[0]))
        plan = {f"model.layers.{number}.post_attention_layernorm": style}
        plan |= {f"{mlp}.{name}_proj": parallel.ColwiseParallel(input_layouts=Shard(1)) for name in ("gate", "up")}
        plan[f"{mlp}.down_proj"] = parallel.RowwiseParallel()
        parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)


class Scattered(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.chunk(2, 1)[rank()].clone()

    @staticmethod
    def backward(context, gradient):
        dist.all_gather(pieces := [torch.empty_like(gradient) for _ in range(2)], gradient.contiguous())
        return torch.cat(pieces, 1)


HEALTHY = {
    "tensor parallel": (2, lambda: train(tensor_parallel)),
    "tensor parallel in bf16": (2, lambda: train(tensor_parallel, autocast=torch.bfloat16)),
    "sequence parallel": (2, lambda: train(sequence_parallel)),
    "by hand": (2, lambda: train(by_hand)),
    "FSDP2": (2, lambda: train(fsdp, shard=own_shard())),
    "FSDP2 with uneven shards": (3, lambda: train(fsdp)),
    "DDP": (2, lambda: train(ddp, shard=own_shard())),
    "DDP in bf16, accumulating": (
        2,
        lambda: train(ddp, shard=own_shard(), num_microbatches=2, autocast=torch.bfloat16),
    ),
    "FSDP2 and tensor parallel": (4, two_axes),
}


@pytest.fixture(scope="module")
def healthy_runs(record_jobs):
    """The runs of `HEALTHY` that have this many ranks, by layout."""

    @functools.cache
    def healthy_runs(num_ranks):
        jobs = {layout: job for layout, (size, job) in HEALTHY.items() if size == num_ranks}
        return dict(zip(jobs, record_jobs(num_ranks, *jobs.values()), strict=True))

    return healthy_runs


@pytest.mark.slow
@pytest.mark.parametrize("layout", HEALTHY)
def test_a_layout_agrees_with_one_process(healthy_runs, reference, layout):
    num_ranks, _ = HEALTHY[layout]
    run = healthy_runs(num_ranks)[layout]
    for comparison in (probe.compare(run, reference), probe.compare(reference, run)):
        assert problems(comparison) == [] and len(rows(comparison, role="grad")) == 3 * 21
        assert layout == "by hand" or {row["compared_by"] for row in rows(comparison, role="grad")} == {"sketch"}


@pytest.mark.slow
def test_two_world_sizes_and_two_layouts_with_clipping(record, record_jobs):
    def job(*changes, num_steps=3):
        return lambda: train(*changes, num_steps=num_steps, shard=own_shard(), clip=0.1)

    fault = inject(ACT, lambda x: x * 3, in_backward=True)
    (four,) = record_jobs(4, job(fsdp))
    two, faulty = record_jobs(2, job(ddp), job(fault, fsdp, num_steps=1))
    assert problems(probe.compare(four, two)) == []
    assert problems(probe.compare(record(lambda: train(clip=0.1)), four)) == []
    assert cause(probe.compare(faulty, four)) == ("factor", 0, "model.layers.1.mlp.gate_proj.weight")
    assert cause(probe.compare(faulty, two)) == ("factor", 0, ACT)


def test_one_rank_that_computes_differently_is_named(record_jobs):
    def job(bad_rank):
        change = inject(ACT, lambda x: x.roll(int(rank() == bad_rank), 1))
        return lambda: train(change, ddp, num_steps=1, shard=own_shard())

    error = only_error(probe.compare(*record_jobs(4, job(2), job(None))))
    assert (error.evidence["cause"], error.ranks, error.where) == ("order", [2], f"LlamaForCausalLM.{ACT}")


def test_a_missing_all_reduce(record_jobs, reference):
    def unreduced(model):
        from torch.distributed.tensor import Partial, parallel

        tensor_parallel(model, **{"model.layers.*.mlp.down_proj": parallel.RowwiseParallel(output_layouts=Partial())})

    jobs_by_place = {
        "model.layers.0.mlp.down_proj": one_step(unreduced),
        "model.layers.1.mlp.down_proj": one_step(functools.partial(by_hand, without="1.down_proj")),
        "model.layers.1.mlp.gate_proj or ": one_step(functools.partial(by_hand, without="1.input")),
    }
    for place, run in zip(jobs_by_place, record_jobs(2, *jobs_by_place.values()), strict=True):
        kind, step, where = cause(probe.compare(run, reference))
        assert (kind, step) == ("partial sum", 0) and where.startswith(place) and where.count(".layers.") <= 2


def test_gradients_summed_instead_of_averaged(record, record_jobs, reference):
    def summing(model):
        def add_up(_, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        (wrapped := ddp(model)).register_comm_hook(None, add_up)
        return wrapped

    def job(clip):
        return lambda: train(summing, num_steps=1, shard=own_shard(), clip=clip)

    unclipped, clipped = record_jobs(2, job(None), job(0.1))
    for comparison in (probe.compare(unclipped, reference), probe.compare(clipped, record(one_step(clip=0.1)))):
        assert cause(comparison) == ("factor", 0, "all gradients")
        assert "times 2.0, the size of the group" in str(comparison)


def test_a_shard_loaded_at_the_wrong_offset(record_jobs, reference):
    def shifted(model):
        whole = model.model.layers[1].mlp.up_proj.weight.detach().clone()
        tensor_parallel(model)
        model.model.layers[1].mlp.up_proj.weight.data.to_local().copy_(whole[rank() * 23 :][:24])

    def loading(shard_of_rank):
        return one_step(functools.partial(by_hand, wrong_slice=("1.up_proj", shard_of_rank)))

    runs = record_jobs(2, one_step(shifted), loading(lambda _: 0))
    runs += record_jobs(2, loading(lambda own: 1 - own), shards=SHARDS)
    offset, twice, swapped = (probe.compare(run, reference) for run in runs)
    expected = ("weights", 0, "model.layers.1.mlp.up_proj.weight")
    assert cause(offset) == expected
    assert cause(twice) == expected and "ranks 0-1 hold the same shard" in str(twice)
    assert cause(swapped) == expected and "in another order" in str(swapped)


def test_declared_shards_are_compared_element_by_element(record, record_ranks):
    shards = [{"names": glob, "dim": dim} for glob, dim in SHARDS.items()]
    shards += [{"names": ["*.act_fn", "*.nowhere"], "dim": -1, "of": "output"}]
    capture = {"save": "*.1.mlp", "steps": 0}
    reference = record(lambda: train(num_steps=1), **capture)
    run = record_ranks(lambda: train(by_hand, num_steps=1), 2, shards=shards, **capture)
    assert [finding.kind for finding in run.findings if finding.severity != "info"] == ["unmatched_pattern"]
    comparison = probe.compare(run, reference)
    assert problems(comparison) == [] and {row["difference"] for row in rows(comparison, role="parameter")} == {
        "identical"
    }
    (row,) = rows(comparison, name=f"LlamaForCausalLM.{ACT}", role="output")
    assert (row["compared_by"], row["shape"]) == ("tensor", [4, 16, 48]) and row["max_abs_error"] < 1e-6
    rolled = record_ranks(lambda: train(by_hand, inject(ACT, lambda x: x.roll(1, 1)), num_steps=1), 2, shards=shards)
    assert cause(probe.compare(rolled, reference)) == ("order", 0, ACT)


def test_different_data_under_a_split_batch(record_jobs, reference):
    runs = record_jobs(2, one_step(ddp, shard=(0, 2)), lambda: train(ddp, num_steps=1, seed=rank()))
    assert [cause(probe.compare(run, reference))[0] for run in runs] == ["data", "data"]


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))


def pipeline(renumbers, faulty_layer=None):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model = seeded(layers)
    if faulty_layer:
        model[faulty_layer][0].register_forward_hook(lambda _, args, output: output * 1.01)
    own = model[2 * rank() : 2 * rank() + 2]
    own = nn.Sequential(*own) if renumbers else own
    example = torch.zeros(3, 8, requires_grad=True)
    stage = PipelineStage(own, rank(), 2, torch.device("cpu"), input_args=example, output_args=example)
    schedule = Schedule1F1B(stage, 2, loss_fn=lambda output, _: output.square().mean())
    optimizer = torch.optim.SGD(own.parameters(), lr=0.05, momentum=0.9)
    for step in range(3):
        optimizer.zero_grad()
        schedule.step(batch(step, seed=0)) if rank() == 0 else schedule.step(target=torch.zeros(6))
        optimizer.step()


@pytest.mark.parametrize("renumbers", [False, True])
def test_a_pipeline(record, record_jobs, renumbers):
    single = record(lambda: loop(seeded(layers)))
    faulty_layers = (1, 3)
    jobs = [functools.partial(pipeline, renumbers, layer) for layer in (None, *faulty_layers)]
    healthy, *faulty_runs = record_jobs(2, *jobs)
    for comparison in (probe.compare(healthy, single), probe.compare(single, healthy)):
        assert problems(comparison) == [] and len(rows(comparison, role="grad")) == 3 * 8
    for layer, faulty in zip(faulty_layers, faulty_runs, strict=True):
        for other in (single, healthy):
            error = only_error(probe.compare(faulty, other))
            assert (error.ranks, error.where) == ([layer // 2], f"Sequential.{layer % 2 if renumbers else layer}.0")
