"""Against the real msprobe: dumps that it has just written, its reading of our export, and a script written for it."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import command
from jobs import batch, loop, only_error, verdict

import probe

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[1] / "helpers" / "msprobe_job.py"
WITH_PEER = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "peer"))}
HEALTHY = ["healthy:L0", "healthy:L1", "healthy:mix", "bf16:L0", "fp16:L0", "fp16:L1", "skip:mix", "scaled:L0"]
FAULTS = {
    "nan:L0": ("overflow", "before Net.blocks.1.down"),
    "nan:L1": ("overflow", "Torch.log.0.forward"),
    "nan:mix:tensor": ("overflow", "Torch.log.0.forward (Net.blocks.1"),
    "inf:L1": ("overflow", "Torch.exp.0.forward"),
    "backward:L0": ("overflow", "Net.blocks.1"),
    "backward:mix": ("overflow", "Torch.sqrt.0.backward"),
    "data:mix": ("overflow", "the input of Net"),
    "weight:L0": ("divergence", "Net.blocks.0.up.weight"),
    "weight:mix:md5": ("divergence", "Net.blocks.0.up.weight"),
    "max:L1": ("collective_mismatch", "all_reduce"),
}


def python(*args, env=WITH_PEER):
    done = subprocess.run([sys.executable, *map(str, args)], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    python(SCRIPT, folder, *HEALTHY, *FAULTS)
    return lambda name: folder / name.replace(":", "-")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_dump_has_no_error_and_no_warning(dump, name):
    assert {finding.severity for finding in probe.open(dump(name)).findings} == {"info"}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_placed(dump, name):
    run, (kind, where) = probe.open(dump(name)), FAULTS[name]
    assert verdict(run) == (kind, 1, [2]) and where in only_error(run).where, str(run)


@pytest.mark.parametrize(("name", "level"), [("bf16", "L0"), ("fp16", "L0"), ("fp16", "L1")])
def test_precision_and_a_loss_scale_are_no_difference(dump, name, level):
    compared = probe.compare(dump(f"{name}:{level}"), dump(f"healthy:{level}"))
    assert compared.ok, str(compared)


def test_a_scale_error_is_placed(dump):
    found = probe.compare(dump("scaled:L0"), dump("healthy:L0")).findings[0]
    assert (found.step, found.ranks, found.evidence["name"]) == (1, [2], "Net.blocks.1.down")
    assert "times 1.05" in found.message


def test_import_keeps_the_verdict_and_the_tensors_and_leaves_the_dump_alone(dump, tmp_path):
    source = dump("nan:mix:tensor")
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    assert command("import", source, "-o", tmp_path / "run").returncode == 0
    direct, imported = probe.open(source), probe.open(tmp_path / "run")
    assert imported.findings == direct.findings
    tensors = [run.tensor("Net.head", rank=1, step=0) for run in (direct, imported)]
    assert tensors[0].shape == (8, 4) and (tensors[0] == tensors[1]).all()
    assert before == {path: path.stat().st_mtime_ns for path in source.rglob("*")}


@pytest.mark.parametrize("part", ["step1", "step1/rank2", "step1/rank2/dump.json"])
def test_a_part_of_a_dump_is_enough(dump, part):
    assert verdict(probe.open(dump("nan:L1") / part)) == ("overflow", 1, [2])


def test_missing_ranks_are_named(dump, tmp_path):
    shutil.copytree(dump("nan:L1"), tmp_path / "some", ignore=shutil.ignore_patterns("rank1"))
    run = probe.open(tmp_path / "some")
    assert verdict(run) == ("overflow", 1, [2]) and "missing records on rank 1" in str(run)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(dump, tmp_path, encoding):
    shutil.copytree(dump("nan:L1"), tmp_path / "saved")
    for path in (tmp_path / "saved").rglob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert probe.open(tmp_path / "saved").findings == probe.open(dump("nan:L1")).findings


def test_the_whole_entries_of_a_half_written_file_are_kept(dump, tmp_path):
    shutil.copytree(dump("nan:L1"), tmp_path / "cut", ignore=shutil.ignore_patterns("step2"))
    path = tmp_path / "cut/step1/rank2/dump.json"
    text = path.read_text()
    path.write_text(text[: text.index("Tensor.square.0.backward") + 100])
    run = probe.open(tmp_path / "cut")
    assert "first appeared on rank 2 in Torch.log.0.forward" in str(run) and "cut short" in str(run)


@pytest.mark.parametrize("level", ["module", "op"])
def test_msprobe_compares_our_export(record_ranks, tmp_path, level):
    import torch

    def train(factor):
        from jobs import seeded

        loop(torch.nn.parallel.DistributedDataParallel(seeded()), 2, data=lambda step: batch(step) * factor)

    for name, factor in (("own", 30), ("other", 1)):
        run = record_ranks(lambda factor=factor: train(factor), 2, level=level)
        assert command("export", run.path, "--format", "msprobe", "-o", tmp_path / name).returncode == 0
    sides = ["-tp", tmp_path / "own/step0", "-gp", tmp_path / "other/step0"]
    done = python("-c", "from msprobe.msprobe import main; main()", "compare", *sides, "-o", tmp_path / "result")
    assert [line for line in done.stdout.splitlines() if "[ERROR]" in line and "CANN" not in line] == []
    tables = sorted((tmp_path / "result").glob("compare_result*.csv"))
    assert len(tables) == 2
    rows = {row["NPU Name"]: row for row in csv.DictReader(tables[0].read_text("utf-8-sig").splitlines())}
    row = rows["Module.module.fc1.Linear.forward.0.input.0"]
    assert float(row["NPU max"]) == pytest.approx(30 * float(row["Bench max"]))


def test_a_script_runs_with_only_its_import_changed(dump, tmp_path):
    script = tmp_path / SCRIPT.name
    script.write_text(SCRIPT.read_text().replace("from msprobe.pytorch import", "from probe.msprobe import"))
    python(script, tmp_path, "healthy:L0", "nan:L1", "weight:L0", env=os.environ)
    assert json.loads(command("check", tmp_path / "healthy-L0", "--json").stdout) == {"ok": True, "findings": []}
    run = probe.open(tmp_path / "nan-L1")
    assert verdict(run) == ("overflow", 1, [2]) and "aten.log" in only_error(run).where
    assert verdict(probe.open(tmp_path / "weight-L0")) == ("divergence", 1, [2])
    compared = probe.compare(tmp_path / "healthy-L0", dump("healthy:L0"))
    assert compared.ok and compared.table.num_rows > 400, str(compared)
    assert not probe.compare(tmp_path / "healthy-L0", dump("scaled:L0")).ok
