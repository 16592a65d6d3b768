"""The live verdict under `attach`, with its real watcher, and `probe check --follow`."""

import json
import logging
import queue
import subprocess
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import webhooks
from commands import PROBE, command
from forked import run_ranks, started_ranks
from jobs import batch, column, loop, rank, seeded, verdict
from killing import watcher_of
from torch.nn.parallel import DistributedDataParallel

import probe
from probe.storage import orders
from probe.storage.journal import writer
from probe.storage.remote.stores import Folder


def nan_at(bad_step, bad_rank=0):
    return lambda step: batch(step) / ((step, rank()) != (bad_step, bad_rank))


def exit_codes(train, num_ranks, folder, **options):
    with started_ranks(train, num_ranks, folder, live=True, **options) as (processes, _):
        for process in processes:
            process.join(90)
        return [process.exitcode for process in processes]


def test_a_job_that_is_over_before_the_watcher_starts_is_told_at_its_end(new_folder):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("probe").addHandler(handler)
    try:
        with probe.attach(new_folder()):
            loop(data=nan_at(1))
    finally:
        logging.getLogger("probe").removeHandler(handler)
    assert [(record.levelname, record.finding.kind, record.finding.step) for record in records] == [
        ("ERROR", "overflow", 1)
    ]


def test_a_finding_reaches_the_log_the_callback_and_the_webhook_while_the_job_runs(new_folder, capfd, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    found, children = queue.Queue(), psutil.Process().children()
    with webhooks.server() as (url, bodies), probe.attach(folder := new_folder(), on_finding=found.put, webhook=url):
        loop(data=nan_at(1))
        assert found.get(timeout=60).step == bodies.get(timeout=60)["finding"]["step"] == 1
        assert psutil.Process().children() == children
    assert found.empty() and bodies.empty()
    assert capfd.readouterr().err.count("probe: overflow at step 1") == 1
    assert not any(b"secret-path" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_watcher_that_is_killed_is_replaced_and_tells_nothing_twice(new_folder, monkeypatch):
    found, folder = queue.Queue(), new_folder()
    monkeypatch.setenv("WATCHED_RUN", str(folder))
    with probe.attach(folder, on_finding=found.put):
        model = loop(data=nan_at(1))
        assert found.get(timeout=60).kind == "overflow"
        watcher_of(folder).kill()
        loop(model)
        while orders.read(Folder(folder), 0, "default").judged_step < 6:
            time.sleep(0.1)
    assert found.empty() and orders.read(Folder(folder), 0, "default").is_final


def save_with_torch(model, path):
    from torch import save

    save(model.state_dict(), path)


def save_with_safetensors(model, path):
    from safetensors.torch import save_file

    save_file(model.state_dict(), path)


def save_distributed(model, path):
    from torch.distributed.checkpoint import save

    save(model.state_dict(), checkpoint_id=path, no_dist=True)


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_with_torch, save_with_safetensors, save_distributed])
def test_a_stop_comes_before_the_poisoned_checkpoint(new_folder, tmp_path, save):
    model = seeded()
    with (
        pytest.raises(SystemExit, match="stopped: overflow at step 2"),
        probe.attach(run := new_folder(), on_error="stop"),
    ):
        loop(model, 5, data=nan_at(2), before=lambda step: save(model, tmp_path / f"saved-{step}"))
    assert sorted(path.name for path in tmp_path.glob("saved-*")) == ["saved-0", "saved-1", "saved-2"]
    assert verdict(probe.open(run)) == ("overflow", 2, [0])


def test_on_error_as_an_argument_wins_over_a_file(new_folder, tmp_path):
    (config := tmp_path / "probe.toml").write_text('on_error = "stop"')
    with probe.attach(run := new_folder(), config=config, on_error="continue"):
        loop(data=nan_at(2))
    assert probe.open(run)._stored.ranks[0].manifest.ending.state == "returned"


@pytest.mark.slow
def test_an_error_in_the_last_step_still_stops_the_job(new_folder):
    with pytest.raises(SystemExit, match="overflow at step 2"), probe.attach(new_folder(), on_error="stop"):
        loop(data=nan_at(2))


@pytest.mark.slow
def test_a_fault_on_one_rank_stops_all_even_one_that_catches_everything(new_folder, tmp_path):
    def train():
        def before(step):
            if (step, rank()) == (3, 2):
                model.module.fc1.weight.data[0, 0] += 1
            if rank() == 0:
                torch.save(model.state_dict(), tmp_path / f"saved-{step}")

        model = DistributedDataParallel(seeded())
        try:
            loop(model, 1000, before=before)
        except SystemExit:
            if rank() != 0:
                raise
            threading.Event().wait()

    assert exit_codes(train, 3, folder := new_folder(), on_error="stop") == [1, 1, 1]
    assert verdict(probe.open(folder)) == ("divergence", 3, [2])
    assert not (tmp_path / "saved-4").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stuck", [lambda: dist.recv(batch(0), 0), lambda: threading.Event().wait()])
def test_hang_timeout_ends_a_hang_and_the_files_still_show_it(new_folder, stuck):
    def train():
        loop(DistributedDataParallel(seeded()), before=lambda step: (step, rank()) == (1, 1) and stuck())

    assert exit_codes(train, 3, folder := new_folder(), hang_timeout=4) == [1, 1, 1]
    assert verdict(probe.open(folder)) == ("hang", 1, [1])


@pytest.mark.slow
def test_a_call_that_a_thread_from_before_the_block_will_make_is_no_deadlock(new_folder):
    def train():
        def send_late():
            is_due.wait()
            time.sleep(6)
            dist.send(batch(0), 1)

        is_due = threading.Event()
        if rank() == 0:
            threading.Thread(target=send_late).start()
        with probe.attach(folder, hang_timeout=60):
            loop()
            is_due.set()
            if rank() == 1:
                dist.recv(batch(0), 0)
            dist.barrier()
        return "finished"

    folder = new_folder()
    assert run_ranks(train, 2) == ["finished"] * 2


@pytest.mark.slow
def test_a_finding_across_ranks_keeps_its_steps_on_disk(new_folder):
    def train():
        def before(step):
            if (step, rank()) == (40, 1):
                model.module.fc1.weight.data[0, 0] += 1
            time.sleep(0.02)

        writer.SEGMENT_BYTES = 20_000
        model = DistributedDataParallel(seeded())
        loop(model, 1)
        while not orders.read(Folder(folder), 0, "default"):
            time.sleep(0.1)
        time.sleep(2)
        loop(model, 300, before=before)

    folder = new_folder()
    assert exit_codes(train, 3, folder, keep_steps=3) == [0, 0, 0]
    run = probe.open(folder)
    kept = column(run, "SELECT DISTINCT step FROM records WHERE rank = 2")
    assert verdict(run) == ("divergence", 41, [1]) and 41 in kept and 20 not in kept and 100 not in kept


@pytest.mark.slow
def test_the_users_checks_run_live(new_folder):
    class Limit(probe.Check):
        def update(self, step):
            if step.scalars().num_rows:
                yield probe.Finding.create("limit", "error", "too much", step=step.number)

    with (
        pytest.raises(SystemExit, match="too much"),
        probe.attach(run := new_folder(), checks=[Limit], on_error="stop"),
    ):
        loop(num_steps=10_000, before=lambda step: (step == 2 and probe.log(kl=1)) or time.sleep(0.01))
    assert verdict(probe.open(run)) == ("limit", 2, [])


def following(folder, *flags):
    follower = subprocess.Popen([*PROBE, "check", "--follow", *flags, folder], stdout=-1, stderr=-1, text=True)
    assert "following the job" in follower.stderr.readline()
    return follower


@pytest.mark.slow
def test_following_skips_an_earlier_job_and_goes_through_a_restart(new_folder):
    with probe.attach(folder := new_folder(), live=False):
        loop(data=nan_at(0))
    with following(folder, "--json-lines") as follower:
        assert "has ended. Waiting 60 s for a new one" in follower.stderr.readline()
        with pytest.raises(ZeroDivisionError), probe.attach(folder, live=False):
            loop(data=nan_at(2))
            first = json.loads(follower.stdout.readline())
            raise ZeroDivisionError
        assert (first["attempt"], first["finding"]["kind"], first["finding"]["step"]) == (1, "overflow", 2)
        with probe.attach(folder, live=False):
            loop()
        last = json.loads(follower.communicate()[0].splitlines()[-1])
    assert follower.returncode == 0 and [finding["evidence"]["attempt"] for finding in last["findings"]] == [1]


@pytest.mark.slow
def test_following_with_json_streams_one_object(new_folder):
    with following(folder := new_folder(), "--json") as follower:
        with probe.attach(folder, live=False):
            loop(data=nan_at(1))
            streamed = follower.stdout.readline() + follower.stdout.readline()
        whole = json.loads(streamed + follower.stdout.read())
    assert "overflow at step 1" in streamed and (whole["ok"], len(whole["live"])) == (False, 1)
    assert whole["findings"] == json.loads(command("check", folder, "--json").stdout)["findings"]


def test_following_a_job_that_had_ended_says_so(record, monkeypatch):
    folder = record(lambda: loop(data=nan_at(1))).path
    refused = command("check", "--follow", "--wait", "0", folder)
    assert (refused.returncode, refused.stdout) == (2, "") and "no job has started" in refused.stderr
    monkeypatch.setattr("probe._follow.DEFAULT_WAIT_S", 0)
    told = command("check", "--follow", folder)
    assert told.returncode == 1 and "the verdict on the one that had ended before" in told.stderr
    assert command("check", "--follow", "--attempt", "0", folder).stdout == told.stdout
