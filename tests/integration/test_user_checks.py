"""A user's check on real jobs: live under `launch`, at the end under `attach`, and later from the stored run."""

import json
import os
import threading
import time

import pytest
import torch
from commands import command
from jobs import loop, rank

import probe


def limit_check(calls_file=None):
    """Made in a function, so that it is pickled by value."""

    class OverLimit(probe.Check):
        def update(self, step):
            for row in step.scalars().to_pylist():
                if row["value"] > 100:
                    headline = f"{row['name']} is {row['value']:g}"
                    yield probe.Finding.create(
                        "limit", "error", headline, advice="lower it", step=step.number, ranks=[row["rank"]]
                    )

        def finish(self):
            if calls_file:
                with open(calls_file, "a") as file:
                    file.write("finish\n")

    return OverLimit()


def logging_job(num_steps, pause_s=0.0):
    def train():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(num_steps):
            probe.log(kl=torch.tensor(500.0 if (step, torch.distributed.get_rank()) == (2, 1) else 1.0))
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(pause_s)
        return "finished"

    return train


def summaries(run):
    return [(found.kind, found.step, found.ranks) for found in run.findings]


@pytest.mark.slow
def test_under_launch_its_error_stops_the_job_and_is_stored(cluster, new_folder):
    told = []
    options = {"output": new_folder(), "on_error": "stop", "on_finding": told.append}
    run = probe.ray.launch(logging_job(2000, pause_s=0.05), 2, checks=[limit_check()], **options)
    assert summaries(run) == [("limit", 2, [1])] and run.results == [None, None]
    assert [found.headline for found in told] == ["kl is 500"]

    opened = probe.open(run.path)
    assert opened.findings == run.findings and opened.findings[0].advice == "lower it"
    assert "kl is 500" in (run.path / "report.html").read_text()
    assert summaries(probe.open(run.path, checks=[limit_check()])) == [("limit", 2, [1])]


@pytest.mark.slow
def test_under_launch_its_failure_does_not_stop_the_job(cluster, new_folder):
    class Broken(probe.Check):
        def update(self, step):
            raise RuntimeError("my bug")

    run = probe.ray.launch(logging_job(30, pause_s=0.05), 1, output=new_folder(), on_error="stop", checks=[Broken])
    assert run.results == ["finished"]
    assert summaries(run) == summaries(probe.open(run.path)) == [("check_failed", 0, [])] and not run.ok


@pytest.mark.slow
def test_a_check_that_the_coordinator_cannot_load_runs_at_the_end(cluster, new_folder):
    launcher = os.getpid()

    class OnlyHere(type(limit_check())):
        def __getstate__(self):
            return {"state": 1}

        def __setstate__(self, state):
            assert os.getpid() == launcher

    run = probe.ray.launch(logging_job(4), 2, output=new_folder(), checks=[OnlyHere()])
    assert summaries(run) == [("limit", 2, [1])]


def test_a_check_that_cannot_be_sent_is_refused_before_the_launch(new_folder):
    check = limit_check()
    check.lock = threading.Lock()
    with pytest.raises(probe.ProbeError, match="checks can't be sent to the coordinator"):
        probe.ray.launch(logging_job(1), 1, output=(folder := new_folder()), checks=[check])
    assert not folder.exists()


def test_under_attach_one_rank_runs_it_on_the_rows_of_all(record_ranks, tmp_path):
    run = record_ranks(logging_job(4), 3, checks=[limit_check(tmp_path / "calls")])
    assert summaries(run) == [("limit", 2, [1])]
    assert (tmp_path / "calls").read_text() == "finish\n"
    checked = command("check", run.path, "--json")
    assert checked.returncode == 1 and json.loads(checked.stdout)["findings"][0]["kind"] == "limit"


def test_under_attach_it_is_logged_and_a_result_that_has_not_come_is_missed(new_folder, capsys):
    with probe.attach(folder := new_folder(), checks=[limit_check()]):
        probe.log(kl=101)
        loop(num_steps=1)
        assert [found.where for found in probe.open(folder).findings] == ["OverLimit"]
    assert summaries(probe.open(folder)) == [("limit", 0, [rank()])]
    assert "probe: kl is 101" in capsys.readouterr().err


def test_a_mask_is_no_overflow_after_updates_under_pause(record):
    def train():
        model = torch.nn.Linear(4, 4)
        model.register_buffer("mask", torch.full((4, 4), float("-inf")).triu(1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(7):
            (model(torch.ones(4, 4)) + model.mask).softmax(-1).square().sum().backward()
            if step in (3, 4):
                with probe.pause():
                    optimizer.step()
            else:
                optimizer.step()
            optimizer.zero_grad()

    assert record(train).findings == []
