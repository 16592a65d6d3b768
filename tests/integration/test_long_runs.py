"""Few files however long the run, and `keep_steps`."""

import pytest
import torch
from jobs import batch, column, loop, rank, rows, seeded, verdict
from torch.nn.parallel import DistributedDataParallel as DDP

import probe
from probe.storage.journal import writer
from probe.storage.parquet import compactor
from probe.storage.reader import datasets
from probe.worker_hooks.output import flusher

pytestmark = pytest.mark.slow

STEPS = "SELECT DISTINCT step FROM records ORDER BY 1"
ALL = "SELECT step, name, role, hash FROM records ORDER BY seq"


@pytest.fixture(autouse=True)
def a_segment_every_step(monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1)


def test_parts_grow_with_the_run(record):
    run = record(lambda: loop(num_steps=300))
    assert len(list(run.path.glob("records/**/*.parquet"))) < 40 and run.findings == []
    assert rows(run, "SELECT count(DISTINCT step), count(*) - count(DISTINCT seq) FROM records") == [(300, 0)]


def test_large_journals_are_not_held_in_memory(record, monkeypatch):
    expected = rows(record(loop), ALL)
    monkeypatch.setattr(compactor.Compactor, "add", lambda *args: None)
    monkeypatch.setattr(datasets, "MAX_BYTES_HELD", 0)
    run = record(loop)
    assert rows(run, ALL) == expected and len(run.records().files) == 3


def test_keep_steps_keeps_the_first_and_the_last(record):
    run = record(lambda: loop(num_steps=40, before=lambda step: step == 20 and probe.save("x", batch(0))), keep_steps=5)
    assert column(run, STEPS) == [0, 1, 20, 35, 36, 37, 38, 39] and run.tensor("x").shape == (6, 8)
    assert column(run, "SELECT count(*) FROM steps") == [41]
    assert [(finding.severity, finding.where) for finding in run.findings] == [("info", "keep_steps")]


def test_keep_steps_keeps_an_overflow_with_no_coordinator(record):
    def train():
        loop(num_steps=60, data=lambda step: batch(step) / (step != 30))

    run = record(train, keep_steps=3)
    assert column(run, STEPS) == [0, 1, *range(22, 33), 57, 58, 59]
    assert verdict(run) == ("overflow", 30, [0])


def test_keep_steps_keeps_what_only_the_coordinator_can_see(cluster, tmp_path):
    def train():
        import time

        def before(step):
            time.sleep(0.03)
            if (rank(), step) == (2, 20):
                model.module.fc1.weight.data.view(torch.int32)[0, 0] ^= 1 << 12

        writer.SEGMENT_BYTES = 1
        loop(model := DDP(seeded()), 80, before=before)

    run = probe.ray.launch(train, 3, output=tmp_path / "run", keep_steps=2)
    stored = probe.open(run.path)
    assert verdict(run) == verdict(stored) == ("divergence", 20, [2])
    assert stored.findings[0].evidence["cause"] == "outside"
    assert column(stored, STEPS)[:13] == [0, 1, *range(12, 23)] and 25 not in column(stored, STEPS)


def test_level_auto_thins_a_long_run_and_keeps_the_evidence(record, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 150_000)
    monkeypatch.setattr(flusher, "INTERVAL_S", 0.01)

    def train():
        model = seeded(lambda: torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8))))
        model[3].register_forward_hook(lambda module, args, output: output / (len(steps) != 1501))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        steps = []
        for step in range(2000):
            steps.append(step)
            model(batch(step)).square().mean().backward()
            if step != 1500:
                optimizer.step()
            optimizer.zero_grad()

    run = record(train, level="auto", max_disk_mb=5)
    assert sum(path.stat().st_size for path in run.path.rglob("*.parquet")) < 5e6
    assert [(finding.severity, finding.step, finding.where[:27]) for finding in run.findings] == [
        ("error", 1500, "aten.div (Sequential.3, tes"),
        ("info", None, "max_disk_mb"),
    ]
    whole = column(run, "SELECT DISTINCT step FROM records WHERE role = 'grad' ORDER BY 1")
    assert {*range(100), *range(1492, 1503), *range(1900, 2000)} <= set(whole) and len(whole) < 1000
    assert whole == column(run, "SELECT step FROM coverage WHERE len(signals) > 1 AND step < 2000 ORDER BY 1")
    assert column(run, "SELECT count(*) FROM records WHERE role = 'loss'") == [2000]
