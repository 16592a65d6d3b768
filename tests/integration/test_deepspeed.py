"""DeepSpeed's flat partitions and float32 master weights, with the real package on its CPU accelerator."""

import os
import sys

import pytest
import torch
from forked import run_ranks
from jobs import batch, column, fingerprint, loop, rank, rows, seeded, verdict

import probe

pytestmark = pytest.mark.slow


def build_engine(stage, dtype="bf16", *, trains=True, **precision):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank()), RANK=str(rank()), WORLD_SIZE="2")
    import deepspeed

    # Its shared-memory all-reduce would take a minute to compile. Without it, collectives go through gloo.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # torch has float16 on every CPU, and DeepSpeed asks for instructions that make it fast.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    model = seeded()
    groups = [{"params": layer.parameters()} for layer in (model.fc1, model.fc2)]
    optimizer = torch.optim.AdamW(groups) if trains else None
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": 2}
    if dtype:
        config[dtype] = {"enabled": True, **precision}
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config["zero_optimization"] = zero | {"stage3_param_persistence_threshold": 20}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]


def run_microbatch(engine, x):
    loss = engine(x.to(engine.module.fc1.bias.dtype)).float().square().mean()
    engine.backward(loss)
    engine.step()
    return loss


def train(stage, bad_step=None, **options):
    engine = build_engine(stage, **options)
    losses = []
    for index in range(8):
        x = batch(index) * (torch.nan if (rank(), index // 2) == (1, bad_step) else 1)
        losses.append(run_microbatch(engine, x))
    return fingerprint(engine.module, losses)


def endings(run):
    return column(run, "SELECT ended_by FROM steps WHERE rank = 0 ORDER BY step")


def test_zero_2_is_unchanged_and_its_steps_are_the_engines(record_ranks):
    run = record_ranks(lambda: train(2), 2, level="op")
    assert run.results == run_ranks(lambda: train(2), 2)
    assert run.findings == []
    forwards = rows(run, "SELECT step, microbatch FROM calls WHERE name = 'Net' AND rank = 0 ORDER BY seq")
    assert forwards == [(step, microbatch) for step in range(4) for microbatch in range(2)]
    query = "SELECT DISTINCT name FROM records WHERE role = '{}' AND dtype = '{}' AND step = 3 ORDER BY 1"
    assert column(run, query.format("updated", "float32")) == [
        f"AdamW.param_groups.{index}.params.0" for index in (0, 1)
    ]
    assert len(column(run, query.format("parameter", "bfloat16"))) == 4


def test_an_overflow_under_zero_1(record_ranks):
    assert verdict(record_ranks(lambda: train(1, bad_step=2), 2)) == ("overflow", 2, [1])


@pytest.mark.parametrize("level", ["auto", "op"])
def test_zero_3_is_unchanged_through_a_bad_step(record_ranks, level):
    run = record_ranks(lambda: train(3, bad_step=2), 2, level=level)
    assert run.results == run_ranks(lambda: train(3, bad_step=2), 2)
    assert verdict(run) == ("overflow", 2, [1])
    assert endings(run) == ["update", "update", "discard", "update", "exit"]


def test_the_shards_of_zero_3_add_up_to_the_parameters_of_one_process(record_ranks, record):
    def train_sharded():
        engine = build_engine(3, dtype=None)
        for index in range(4):
            run_microbatch(engine, batch(index // 2, seed=0))

    sharded = record_ranks(train_sharded, 2, save="*.weight")
    model = seeded()
    optimizer = torch.optim.AdamW(model.parameters())
    whole = record(lambda: loop(model, 2, optimizer=optimizer, data=lambda step: batch(step, seed=0)), save="*.weight")
    query = "SELECT name, sum(hash) % 18446744073709551616 FROM records WHERE role = 'initial' GROUP BY 1 ORDER BY 1"
    assert rows(sharded, query) == rows(whole, query) != []
    table = probe.compare(sharded, whole).table.to_pylist()
    updated = [row for row in table if row["role"] == "updated" and row["step"] == 1]
    assert [row["difference"] for row in updated] == ["identical"] * 4
    assert [row["max_abs_error"] for row in updated] == [0, None, 0, None]


def test_a_nan_in_one_ranks_master_weight_is_named_by_its_parameter(record_ranks):
    def train_spoilt():
        engine = build_engine(3)
        for index in range(6):
            if (rank(), index) == (1, 4):
                engine.optimizer.get_local_fp32_param(engine.module.fc2.weight).data[3] = torch.nan
            run_microbatch(engine, batch(index))

    run = record_ranks(train_spoilt, 2, level="auto")
    assert verdict(run) == ("overflow", 2, [1])
    assert "Net.fc2.weight.main_param" in run.findings[0].where
    assert "master weights" in run.findings[0].advice


def test_an_actor_a_critic_and_a_reference_share_their_steps(record_ranks):
    def train_three():
        actor, critic, reference = (build_engine(3, trains=trains) for trains in (True, True, False))
        for index in range(6):
            with torch.no_grad():
                reference(batch(index).bfloat16())
            run_microbatch(actor, batch(index))
            run_microbatch(critic, batch(index + 10))

    run = record_ranks(train_three, 2, level="auto")
    assert run.findings == []
    assert endings(run) == ["update"] * 3 + ["exit"]


@pytest.mark.parametrize("stage", [2, 3])
def test_the_loss_scalers_skips_are_routine(record_ranks, stage):
    run = record_ranks(lambda: train(stage, dtype="fp16", initial_scale_power=20, hysteresis=1), 2, level="auto")
    num_skips = endings(run).count("skip")
    assert num_skips and endings(run) == ["skip"] * num_skips + ["update"] * (4 - num_skips) + ["exit"]
    query = "SELECT max(max) FROM records WHERE role = 'loss_scale' GROUP BY step ORDER BY step"
    assert column(run, query) == [2.0 ** (20 - min(step, num_skips)) for step in range(4)]
    assert run.findings == []
