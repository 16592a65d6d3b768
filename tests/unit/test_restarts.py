"""What a verdict says of the attempts before its own, and of a resumed job's steps."""

import json
import shutil

import torch
from commands import command
from jobs import batch, loop, seeded
from simulated_training import NAN, Training

import probe
from probe.storage import manifest, orders
from probe.storage.layout import RankFiles
from probe.storage.processes import Process
from probe.storage.remote.stores import Folder


def attempt(*, nan_on=None, crash_on=None):
    job = Training(4)
    job.train(2)
    if nan_on is not None:
        job.step({nan_on: {"fc1.output": NAN}})
    if crash_on is not None:
        for rank in job.ranks:
            rank.end("stopped")
        job.ranks[crash_on].end("raised", error="ValueError: bad")
    return job


def run_of(root, *jobs, ranks_per_host=2):
    manifest.create_run(Folder(root))
    for number, job in enumerate(jobs):
        for folder in job.write().glob("*/attempt=0"):
            shutil.copytree(folder, root / folder.parent.name / f"attempt={number}")
        for rank in job.ranks:
            files = RankFiles(root, number, "default", rank.number)
            own = manifest.read_rank(Folder(root), files)
            own.process = Process(host=f"node{rank.number // ranks_per_host}", pid=1)
            manifest.write_rank(files, own)
    return probe.open(root)


def test_a_restart_does_not_hide_a_nan_and_a_crash(tmp_path):
    run = run_of(tmp_path, attempt(nan_on=1, crash_on=1), attempt())
    (finding,) = run.findings
    assert (finding.kind, finding.severity, finding.evidence["kinds"][0]) == ("restart", "warning", "overflow")
    assert finding.headline.startswith("attempt 0 ended after overflow at step 2: a NaN first appeared on rank 1")
    assert "ValueError: bad" in finding.message
    checked = command("check", tmp_path, "--json")
    assert checked.returncode == 0 and json.loads(checked.stdout)["findings"][0]["evidence"]["hosts"] == ["node0"]


def test_a_job_that_ran_to_its_end_and_all_before_it_were_other_jobs(tmp_path):
    assert run_of(tmp_path, attempt(crash_on=0), attempt(nan_on=1), attempt()).findings == []


def test_a_host_that_keeps_coming_up_is_named(tmp_path):
    jobs = [attempt(crash_on=2), attempt(crash_on=0), attempt(crash_on=3), attempt()]
    first, *others = run_of(tmp_path / "two hosts", *jobs).findings
    assert (first.kind, first.evidence) == ("suspect_host", {"host": "node1", "attempts": [0, 2]})
    assert [finding.evidence["attempt"] for finding in others] == [2, 1, 0]
    on_one_host = run_of(tmp_path / "one host", *jobs, ranks_per_host=4)
    assert {finding.kind for finding in on_one_host.findings} == {"restart"}


def test_an_attempt_that_the_watcher_saw_to_its_end_is_not_read_again(tmp_path):
    run_of(tmp_path, attempt(crash_on=0), attempt())
    cause = orders.Cause(kind="crash", step=2, ranks=[0], headline="what the watcher said")
    orders.write(Folder(tmp_path), 0, "default", orders.Orders(errors=[cause]))
    assert "ValueError: bad" in probe.open(tmp_path).findings[0].headline
    orders.write(Folder(tmp_path), 0, "default", orders.Orders(errors=[cause], is_final=True))
    assert probe.open(tmp_path).findings[0].headline == "attempt 0 ended after what the watcher said"


def test_the_verdict_on_a_resumed_job_gives_both_numbers_of_a_step(record):
    model = seeded()
    optimizer = torch.optim.Adam(model.parameters())
    loop(model, 40, optimizer=optimizer)
    run = record(lambda: loop(model, 4, optimizer=optimizer, data=lambda step: batch(step) / (step != 2)))
    assert (run.findings[0].step, run.findings[0].evidence["optimizer_step"]) == (2, 42)
    assert "that is step 42" in str(run)
