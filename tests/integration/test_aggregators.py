"""Launches with real aggregators, on fewer ranks than would get one by themselves."""

import json
import time
from pathlib import Path

import killing
import psutil
import pytest
import torch
import torch.distributed as dist
from commands import command
from jobs import batch, loop, rank, seeded, verdict
from simulated_training import NAN, Training
from torch.nn.parallel import DistributedDataParallel

import probe
from probe.analysis.state import cohorts
from probe.checks import registry

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(cohorts, "MIN_RANKS", 2)


@pytest.fixture
def only_live(monkeypatch):
    """The verdict must be the coordinator's."""
    monkeypatch.setattr(registry, "judge_run", None)
    return monkeypatch.undo


def test_a_lost_aggregator_loses_nothing(cluster, tmp_path, only_live):
    """Rank 9 is no representative."""

    def train():
        def before(step):
            if (rank(), step) == (0, 10):
                Path(tmp_path, "kill").touch()
            while step == 20 and not Path(tmp_path, "killed").exists():
                time.sleep(0.05)

        model = DistributedDataParallel(seeded())
        loop(model, 40, before=before, data=lambda step: batch(step) / ((rank(), step) != (9, 35)))

    def act():
        killing.actor_below(psutil.Process(), "Aggregator").kill()
        Path(tmp_path, "killed").touch()

    told = []
    with killing.once_there_is(tmp_path / "kill", act):
        run = probe.ray.launch(train, 12, output=tmp_path / "run", on_finding=told.append)
    assert verdict(run) == ("overflow", 35, [9]) and run.findings[0] in told
    only_live()
    errors = [finding.message for finding in probe.open(run.path).findings if finding.severity == "error"]
    assert errors == [run.findings[0].message]


def test_a_deadlock_is_found_and_ends_the_job(cluster, tmp_path):
    def train():
        loop(DistributedDataParallel(seeded()), 8)
        if rank() != 2:
            dist.all_reduce(torch.ones(3))

    with pytest.raises(probe.LaunchError) as error:
        probe.ray.launch(train, 3, output=tmp_path / "run")
    assert verdict(error.value.run) == ("hang", 8, [2])


def test_an_error_stops_the_job(cluster, tmp_path):
    def train():
        model = DistributedDataParallel(seeded())
        loop(model, 100_000, data=lambda step: time.sleep(0.02) or batch(step) / ((rank(), step) != (1, 5)))

    run = probe.ray.launch(train, 2, output=tmp_path / "run", on_error="stop")
    assert verdict(run) == ("overflow", 5, [1])
    assert {stored.manifest.ending.state for stored in run._stored.ranks} == {"stopped"}


def test_check_and_report_read_on_a_cluster(cluster, tmp_path):
    job = Training(12)
    job.train(5)
    job.step({9: {"fc1.output": NAN}})
    folder = job.write(rows_per_segment=100)
    done = command("check", folder, "--json", "--address", "auto")
    assert done == command("check", folder, "--json") and json.loads(done.stdout)["findings"][0]["ranks"] == [9]
    for name, flags in (("here", ()), ("there", ("--address", "auto"))):
        assert command("report", folder, "-o", tmp_path / f"{name}.html", *flags).returncode == 1
    assert (tmp_path / "here.html").read_bytes() == (tmp_path / "there.html").read_bytes()
