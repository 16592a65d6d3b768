"""Training under msprobe's calls, and a run's export as a dump."""

import json
import types

import numpy as np
import pytest
import torch
from commands import command
from jobs import batch, column, loop, rows, seeded, verdict

import probe
from probe._export import to_msprobe
from probe.msprobe import PrecisionDebugger, seed_all


def test_an_export_reads_back_with_the_same_verdict(record, tmp_path):
    run = record(lambda: loop(data=lambda step: batch(step).log() if step == 1 else batch(step)), level="op")
    to_msprobe(run, tmp_path / "dump")
    assert verdict(probe.open(tmp_path / "dump")) == verdict(run) == ("overflow", 1, [0])
    with pytest.raises(probe.ProbeError, match="not empty"):
        to_msprobe(run, tmp_path / "dump")


def test_the_debuggers_calls(tmp_path):
    library, model = types.SimpleNamespace(double=lambda x: x * 2), seeded()
    original = library.double
    debugger = PrecisionDebugger(task="statistics", level="L0", dump_path=tmp_path / "run", step=[10, 12])
    debugger.set_init_step(10)
    debugger.register_custom_api(library, "double", "Mine")
    try:
        for step in range(3):
            model(batch(step))
            debugger.start(model)
            output = library.double(model(batch(step)))
            debugger.save(output, "doubled")
            output.sum().backward()
            debugger.stop()
            model(batch(step))
            debugger.step()
    finally:
        debugger.restore_custom_api(library, "double")
        debugger._finish()
    run = probe.open(tmp_path / "run")
    assert library.double is original and run.ok
    for name in ("Net.fc1", "Mine.double"):
        assert column(run, f"SELECT step FROM records WHERE name = '{name}' AND role = 'output' ORDER BY 1") == [10, 12]
    assert run.tensor("doubled", step=12).tolist() == output.tolist()
    assert (run.tensor("doubled", step=12, role="gradient") == 1).all()


def test_seed_all_repeats_every_generator(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    drawn = [(seed_all(seed), torch.rand(1).item(), np.random.rand()) for seed in (3, 3, 4)]
    assert drawn[0] == drawn[1] and drawn[0][1] != drawn[2][1] and drawn[0][2] != drawn[2][2]


@pytest.mark.parametrize("options", [{}, {"crc32": True}], ids=["native writer", "Python's"])
def test_requires_grad_is_recorded_exported_and_imported(record, tmp_path, options):
    def train():
        model = seeded()
        model.fc1.requires_grad_(False)
        loop(model, 1)

    run = record(train, level="op", direction="forward", **options)
    query = """SELECT DISTINCT name[-3:], role, requires_grad FROM records WHERE role IN ('input', 'output')
        AND name LIKE '%.fc_' ORDER BY ALL"""
    expected = [("fc1", "input", False), ("fc1", "output", False), ("fc2", "input", False)]
    assert rows(run, query) == [*expected, ("fc2", "output", True)]
    operators = "SELECT role, requires_grad FROM records WHERE name = 'aten.pow' ORDER BY seq"
    assert rows(run, operators) == [("input", True), ("output", None)]

    assert command("export", run.path, "--format", "msprobe", "-o", tmp_path / "dump").returncode == 0
    (path,) = (tmp_path / "dump").glob("step0/*/dump.json")
    data = json.loads(path.read_text())["data"]
    weights = [data[f"Module.{name}.Linear.forward.0"]["parameters"]["weight"] for name in ("fc1", "fc2")]
    assert [weight["requires_grad"] for weight in weights] == [False, True]
    assert rows(probe.open(tmp_path / "dump"), query) == rows(run, query)
