"""Runs in a real S3 server on loopback."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from forked import run_ranks
from hosts import wait_until
from jobs import batch, column, loop, rank, rows, seeded, verdict
from ray import cloudpickle
from torch.nn.parallel import DistributedDataParallel as DDP

import probe
from probe.storage.journal import writer
from probe.storage.remote import stores
from probe.worker_hooks.output import rank_output

STEPS = "SELECT DISTINCT step FROM records WHERE role = 'updated' ORDER BY 1"
ALL = "SELECT step, name, role, hash FROM records ORDER BY seq"


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(rank_output, "UPLOAD_EVERY_S", 0.02)
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 15_000)


def spooled(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def overflowing():
    print("hello from", rank())
    loop(DDP(seeded()), 4, data=lambda step: (batch(step).abs() - 9 * ((rank(), step) == (1, 2))).log())


def test_weight_logs_go_there_too(s3):
    with probe.attach(s3.uri("synced"), live=False):
        model, other = seeded(), seeded().requires_grad_(False)

        def roll_out(step):
            if step != 5:
                other.load_state_dict(model.state_dict())
            other(batch(step))

        loop(model, 8, before=roll_out)
    assert [(own.kind, own.step) for own in probe.open(s3.uri("synced")).findings[:1]] == [("stale_weights", 5)]


def test_launch_writes_there_and_every_reader_reads_it(s3, cluster, private_spool, capsys):
    run = probe.ray.launch(overflowing, 2, output=s3.uri("launched"), save="fc1", zoom=True)
    assert verdict(run) == ("overflow", 2, [1]) and "aten.log" in run.findings[0].where
    assert run.path == "s3://runs/launched" and "[rank 1] hello from 1" in capsys.readouterr().out
    opened = probe.open(s3.uri("launched"))
    assert opened.findings == run.findings and column(opened, STEPS) == [0, 1, 2, 3]
    assert opened.records().count_rows() > 100 and opened.tensor("fc1", rank=1, step=0).shape == (6, 16)
    done = subprocess.run([sys.executable, "-m", "probe", "replay", s3.uri("launched")], capture_output=True, text=True)
    assert "the inputs are to blame" in done.stdout, done.stderr
    files = s3.files("launched")
    assert not any(".journal" in path for path in files) and spooled(private_spool) == []
    assert files["runs/launched/logs/attempt=0/world=default/rank=0/stdout.txt"] == b"hello from 0\n"
    assert not any(b"probe-test-" in content for content in (*files.values(), str(run).encode()))
    with pytest.raises(probe.ProbeError, match=r"^s3://runs/launched already holds a run"):
        probe.ray.launch(overflowing, 2, output=s3.uri("launched"))


def test_a_killed_rank_is_shipped_by_the_launcher(s3, cluster, private_spool):
    def train():
        loop(DDP(seeded()), before=lambda step: (rank(), step) == (1, 2) and os.kill(os.getpid(), signal.SIGKILL))

    with pytest.raises(probe.LaunchError, match="crash at step 2: rank 1 died"):
        probe.ray.launch(train, 2, output=s3.uri("killed"))
    assert spooled(private_spool) == []
    assert column(probe.open(s3.uri("killed")), STEPS.replace("WHERE", "WHERE rank = 1 AND")) == [0, 1]


def test_ranks_attach_and_a_restart_is_a_new_attempt(s3):
    uri = s3.uri("attached")
    run_ranks(overflowing, 3, uri)
    run_ranks(lambda: loop(DDP(seeded())) and None, 3, uri)
    assert verdict(probe.open(uri, attempt=0)) == ("overflow", 2, [1])
    assert str(probe.open(uri)) == "no error found in 3 ranks\nrun: s3://runs/attached (attempt 1; it also has 0)"


def test_the_watcher_stops_a_job_through_the_store(s3):
    uri = s3.uri("watched")
    with pytest.raises(SystemExit, match="overflow at step 2"), probe.attach(uri, on_error="stop"):
        loop(num_steps=1000, data=lambda step: batch(step) / (step != 2), before=lambda _: time.sleep(0.1))
    assert verdict(probe.open(uri)) == ("overflow", 2, [0])


def test_a_running_job_is_read_from_elsewhere(s3, record, monkeypatch, tmp_path):
    expected = rows(record(lambda: loop(num_steps=30)), ALL)

    def look(step):
        with monkeypatch.context() as patch:
            patch.setenv("PROBE_SPOOL", str(tmp_path / "another host"))
            if step % 10 == 9:
                wait_until(lambda: column(probe.open(s3.uri("live")), STEPS) == list(range(step)))
                assert probe.open(s3.uri("live")).findings == []

    with probe.attach(s3.uri("live")):
        loop(num_steps=30, before=look)
    assert rows(probe.open(s3.uri("live")), ALL) == expected


def test_what_a_killed_rank_had_not_shipped_is_read_from_its_spool(s3, monkeypatch, tmp_path):
    def train():
        loop(before=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGKILL))

    program = f"import probe, pickle, sys\nwith probe.attach({s3.uri('spool')!r}): pickle.load(sys.stdin.buffer)()"
    monkeypatch.setenv("PROBE_SPOOL", str(tmp_path / "own"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    subprocess.run([sys.executable, "-c", program], input=cloudpickle.dumps(train))
    run = probe.open(s3.uri("spool"))
    assert column(run, STEPS) == [0, 1] and [finding.kind for finding in run.findings] == ["crash"]
    monkeypatch.setenv("PROBE_SPOOL", str(tmp_path / "another host"))
    assert f"Copy what {tmp_path}/own/" in str(probe.open(s3.uri("spool")))


def test_an_outage_delays_the_records_and_loses_none(s3, record, capsys):
    said = []

    def weather(step):
        if step == 5:
            s3.stop()
        if step == 15:
            wait_until(lambda: said.append(capsys.readouterr().err) or "The job goes on" in "".join(said))
            s3.start()

    with probe.attach(s3.uri("outage")):
        loop(num_steps=20, before=weather)
    run = probe.open(s3.uri("outage"))
    assert run.findings == [] and rows(run, ALL) == rows(record(lambda: loop(num_steps=20)), ALL)


def test_a_store_that_stays_away_costs_the_job_nothing(s3, cluster, capsys):
    def train():
        loop(before=lambda step: time.sleep(0.5))
        return "weights"

    def stop_once_begun():
        wait_until(lambda: stores.at(s3.uri("gone")).exists(Path("manifest/attempt=0/world=default/rank=0.json")))
        s3.stop()

    stopping = threading.Thread(target=stop_once_begun)
    stopping.start()
    try:
        run = probe.ray.launch(train, 1, output=s3.uri("gone"))
    finally:
        stopping.join()
        s3.start()
    assert run.results == ["weights"] and "can't read s3://runs/gone" in str(run)
    assert "files stay in" in capsys.readouterr().err
    assert column(probe.open(s3.uri("gone")), STEPS) == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("probe-test-secret", "wrong-secret"), "Check its bucket, endpoint and credentials"),
        (("@runs/", "@no-such-bucket/"), "Check its bucket, endpoint and credentials"),
        (("s3://", "s4://"), "can't open s4://runs/bad"),
        (("probe-test-secret", "a/wrong-secret"), "percent-encoded"),
    ],
)
def test_a_wrong_uri_is_refused_without_its_secret(s3, monkeypatch, change, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with pytest.raises(probe.ProbeError, match=message) as error, probe.attach(s3.uri("bad").replace(*change)):
        pytest.fail("the job was started")
    assert "-secret" not in str(error.value)
