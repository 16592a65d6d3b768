"""DeepSpeed's flat partitions and float32 master weights, with the real package on its CPU accelerator."""

import os
import sys

import pytest
import torch
from forked import run_ranks
from jobs import batch, column, fingerprint, rank, rows, seeded, verdict

pytestmark = pytest.mark.slow


def train(stage, bad_step=None):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank()), RANK=str(rank()), WORLD_SIZE="2")
    import deepspeed

    # Its shared-memory all-reduce would take a minute to compile. Without it, collectives go through gloo.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = seeded()
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in (model.fc1, model.fc2)])
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]
    losses = []
    for index in range(8):
        x = batch(index) * (torch.nan if (rank(), index // 2) == (1, bad_step) else 1)
        losses.append(engine(x.bfloat16()).float().square().mean())
        engine.backward(losses[-1])
        engine.step()
    return fingerprint(model, losses)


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
