"""Real jobs in every parallel layout, compared with one process and with each other."""

import functools

import pytest
import torch
import torch.distributed as dist
from jobs import batch, loop, only_error, rank, seeded
from reference_pairs import by_hand, ddp, fsdp, own_piece, plant, tensor_parallel, train
from test_compare import ACT, cause, problems, reference, rows  # noqa: F401
from torch import nn

import probe

# ruff: noqa: F811
SHARDS = {"*.gate_proj.weight": 0, "*.up_proj.weight": 0, "*.down_proj.weight": 1}


def two_axes():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parts = (functools.partial(tensor_parallel, mesh=mesh["tensor"]), functools.partial(fsdp, mesh=mesh["data"]))
    train(*parts, pieces=(rank() // 2, 2))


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
    "FSDP2": (2, lambda: train(fsdp, pieces=own_piece())),
    "FSDP2 with uneven shards": (3, lambda: train(fsdp)),
    "DDP": (2, lambda: train(ddp, pieces=own_piece())),
    "DDP in bf16, accumulating": (
        2,
        lambda: train(ddp, pieces=own_piece(), num_microbatches=2, autocast=torch.bfloat16),
    ),
    "FSDP2 and tensor parallel": (4, two_axes),
}


@pytest.mark.parametrize("layout", HEALTHY)
def test_a_layout_agrees_with_one_process(record_ranks, reference, layout):
    run = record_ranks(*HEALTHY[layout][::-1])
    for comparison in (probe.compare(run, reference), probe.compare(reference, run)):
        assert problems(comparison) == [] and len(rows(comparison, role="grad")) == 3 * 21
        assert layout == "by hand" or {row["compared_by"] for row in rows(comparison, role="grad")} == {"sketch"}


def test_two_world_sizes_and_two_layouts_with_clipping(record, record_ranks):
    def run(wrap, num_ranks, *changes):
        return record_ranks(lambda: train(*changes, wrap, pieces=own_piece(), clip=0.1), num_ranks)

    four, two = run(fsdp, 4), run(ddp, 2)
    assert problems(probe.compare(four, two)) == []
    assert problems(probe.compare(record(lambda: train(clip=0.1)), four)) == []
    faulty = run(fsdp, 2, plant(ACT, lambda x: x * 3, in_backward=True))
    assert cause(probe.compare(faulty, four)) == ("factor", 0, "model.layers.1.mlp.gate_proj.weight")
    assert cause(probe.compare(faulty, two)) == ("factor", 0, ACT)


def test_one_rank_that_computes_differently_is_named(record_ranks):
    def run(bad_rank):
        change = plant(ACT, lambda x: x.roll(int(rank() == bad_rank), 1))
        return record_ranks(lambda: train(change, ddp, pieces=own_piece()), 4)

    error = only_error(probe.compare(run(2), run(None)))
    assert (error.evidence["cause"], error.ranks, error.where) == ("order", [2], f"LlamaForCausalLM.{ACT}")


def test_a_missing_all_reduce(record_ranks, reference):
    def unreduced(model):
        from torch.distributed.tensor import Partial, parallel

        tensor_parallel(model, **{"model.layers.*.mlp.down_proj": parallel.RowwiseParallel(output_layouts=Partial())})

    for change, place in [
        (unreduced, "model.layers.0.mlp.down_proj"),
        (functools.partial(by_hand, without="1.down_proj"), "model.layers.1.mlp.down_proj"),
        (functools.partial(by_hand, without="1.input"), "model.layers.1.mlp.gate_proj or "),
    ]:
        kind, step, where = cause(probe.compare(record_ranks(functools.partial(train, change), 2), reference))
        assert (kind, step) == ("partial sum", 0) and where.startswith(place) and where.count(".layers.") <= 2


@pytest.mark.parametrize("clip", [None, 0.1])
def test_gradients_summed_instead_of_averaged(record, record_ranks, clip):
    def summing(model):
        def add_up(_, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        (wrapped := ddp(model)).register_comm_hook(None, add_up)
        return wrapped

    run = record_ranks(lambda: train(summing, pieces=own_piece(), clip=clip), 2)
    comparison = probe.compare(run, record(lambda: train(clip=clip)))
    assert cause(comparison) == ("factor", 0, "all gradients")
    assert "times 2.0, the size of the group" in str(comparison)


def test_a_shard_loaded_at_the_wrong_offset(record_ranks, reference):
    def shifted(model):
        whole = model.model.layers[1].mlp.up_proj.weight.detach().clone()
        tensor_parallel(model)
        model.model.layers[1].mlp.up_proj.weight.data.to_local().copy_(whole[rank() * 23 :][:24])

    def of(change, **capture):
        return probe.compare(record_ranks(lambda: train(change), 2, **capture), reference)

    expected = ("weights", 0, "model.layers.1.mlp.up_proj.weight")
    assert cause(of(shifted)) == expected
    twice = of(functools.partial(by_hand, wrong_slice=("1.up_proj", lambda _: 0)))
    assert cause(twice) == expected and "ranks 0-1 hold the same shard" in str(twice)
    swapped = of(functools.partial(by_hand, wrong_slice=("1.up_proj", lambda own: 1 - own)), shards=SHARDS)
    assert cause(swapped) == expected and "in another order" in str(swapped)


def test_declared_shards_are_compared_element_by_element(record, record_ranks):
    shards = [{"names": glob, "dim": dim} for glob, dim in SHARDS.items()]
    shards += [{"names": ["*.act_fn", "*.nowhere"], "dim": -1, "of": "output"}]
    capture = {"save": "*.1.mlp", "steps": 0}
    reference = record(lambda: train(num_steps=1), **capture)
    run = record_ranks(lambda: train(by_hand, num_steps=1), 2, shards=shards, **capture)
    assert [each.kind for each in run.findings if each.severity != "info"] == ["unmatched_pattern"]
    comparison = probe.compare(run, reference)
    assert problems(comparison) == [] and {row["difference"] for row in rows(comparison, role="parameter")} == {
        "identical"
    }
    (row,) = rows(comparison, name=f"LlamaForCausalLM.{ACT}", role="output")
    assert (row["compared_by"], row["shape"]) == ("tensor", [4, 16, 48]) and row["max_abs_error"] < 1e-6
    rolled = record_ranks(lambda: train(by_hand, plant(ACT, lambda x: x.roll(1, 1)), num_steps=1), 2, shards=shards)
    assert cause(probe.compare(rolled, reference)) == ("order", 0, ACT)


def test_different_data_under_a_split_batch(record_ranks, reference):
    same_piece = record_ranks(lambda: train(ddp, pieces=(0, 2)), 2)
    larger = record_ranks(lambda: train(ddp, seed=rank()), 2)
    assert [cause(probe.compare(run, reference))[0] for run in (same_piece, larger)] == ["data", "data"]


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
def test_a_pipeline(record, record_ranks, renumbers):
    single, healthy = record(lambda: loop(seeded(layers))), record_ranks(lambda: pipeline(renumbers), 2)
    for comparison in (probe.compare(healthy, single), probe.compare(single, healthy)):
        assert problems(comparison) == [] and len(rows(comparison, role="grad")) == 3 * 8
    for layer in (1, 3):
        faulty = record_ranks(functools.partial(pipeline, renumbers, layer), 2)
        for other in (single, healthy):
            error = only_error(probe.compare(faulty, other))
            assert (error.ranks, error.where) == ([layer // 2], f"Sequential.{layer % 2 if renumbers else layer}.0")
