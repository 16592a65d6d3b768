"""`probe.ray.launch`, on one Ray that all these tests share."""

import contextlib
import io
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import commands
import pandas as pd
import pyarrow.dataset as ds
import pytest
import ray
import torch
import torch.distributed as dist
from commands import program
from jobs import batch, column, fingerprint, loop, rank, seeded, verdict
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import probe
from probe._replay import replay

pytestmark = pytest.mark.usefixtures("cluster")


def alive(run):
    """Ray takes a moment to carry out a kill."""
    deadline = time.monotonic() + 30
    while True:
        numbers = [stored.keys.rank for stored in run._stored.ranks if stored.manifest.process_is_alive()]
        if not numbers or time.monotonic() > deadline:
            return numbers
        time.sleep(0.05)


def assert_same_offline(run):
    assert probe.open(run.path).findings == run.findings
    assert not list(run.path.glob("journal/**/*.journal"))


@pytest.fixture(scope="module")
def healthy(cluster, tmp_path_factory):
    """The run of a healthy job, and what its launch wrote to stdout and stderr. Rank 0's result can't be pickled."""

    def train(greeting):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        print(greeting, rank())
        os.write(2, b"native \xff\n")
        dist.init_process_group("gloo")
        (folder / f"weights-{rank()}").write_text(trained_weights())
        dist.destroy_process_group()
        dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
        dist.barrier()
        dist.destroy_process_group()
        print(*[os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")], end="")
        return threading.Lock() if os.environ["RANK"] == "0" else "finished"

    folder = tmp_path_factory.mktemp("healthy")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        run = probe.ray.launch(train, 2, args=("hello",), output=folder / "run")
    return run, out.getvalue(), err.getvalue()


def trained_weights():
    return fingerprint(loop(DDP(seeded()), 5), [])


def test_a_healthy_job_trains_as_it_would_without_probe(healthy):
    from forked import run_ranks

    run, _, _ = healthy
    weights = [(run.path.parent / f"weights-{number}").read_text() for number in range(2)]
    assert weights == run_ranks(trained_weights, 2)
    assert run.findings == [] and str(run).startswith("no error found in 2 ranks")
    assert_same_offline(run)


def test_the_ranks_have_torchruns_variables_and_only_their_output_is_shown(healthy):
    _, out, err = healthy
    assert "[rank 1] hello 1\n" in out and "[rank 0] native \ufffd\n" in err
    assert "[rank 0] 0 0 2 127.0.0.1\n" in out and "[rank 1] 1 1 2 127.0.0.1\n" in out
    assert all(line.startswith("[rank ") for line in (out + err).splitlines())


def test_a_result_that_cannot_be_sent_costs_only_itself(healthy):
    run, _, err = healthy
    assert run.ok and run.results == [None, "finished"]
    assert "can't be sent back" in err


def test_other_tools_read_the_records(healthy):
    run, _, _ = healthy
    table = ds.dataset(f"{run.path}/records", partitioning="hive").to_table()
    columns = "rank step seq phase name dtype shape min max mean norm num_nan num_inf hash"
    assert set(columns.split()) <= set(table.column_names)
    import duckdb

    with duckdb.connect() as database:
        counted = database.sql(f"SELECT count(*), max(rank) FROM '{run.path}/records/**/*.parquet'").fetchall()[0]
    assert counted == (table.num_rows, 1) == (len(pd.read_parquet(run.path / "records")), 1)
    assert run.records().count_rows() == table.num_rows


class Log(nn.Module):
    def forward(self, x):
        return (x + 10).log()


def overflowing(num_steps, first_step=0, marker=None):
    model = DDP(seeded(lambda: nn.Sequential(Log(), nn.Linear(8, 4))))

    def data(step):
        step += first_step
        if marker:
            (marker / f"reached-{step}").touch()
        time.sleep(0.01)
        return batch(step) - 20 * ((rank(), step) == (1, 3))

    loop(model, num_steps, data=data)
    return "finished"


def test_stopping_at_the_first_error_reports_it_live_and_saves_the_batch(tmp_path, capsys):
    notified = []
    options = {"on_error": "stop", "on_finding": notified.append, "keep_batches": 1}
    run = probe.ray.launch(overflowing, 2, args=(10**6,), output=tmp_path / "run", **options)
    assert verdict(run) == ("overflow", 3, [1])
    assert [(finding.kind, finding.ranks) for finding in notified] == [("overflow", [1])]
    assert capsys.readouterr().err.count(f"probe: {notified[0].headline}\n") == 1
    assert run.results == [None, None] and alive(run) == []
    assert run.batch()["input.0"].max() < -10
    assert_same_offline(run)


@pytest.mark.slow
def test_zoom_names_the_operator_and_replay_blames_its_inputs(tmp_path):
    zoom = {"args": (50, 2, tmp_path), "first_step": 2}
    run = probe.ray.launch(overflowing, 2, args=(6,), output=tmp_path / "run", zoom=zoom)
    assert run.results == ["finished"] * 2
    assert verdict(run) == ("overflow", 3, [1])
    assert run.findings[0].where.startswith("aten.log (Sequential.0, test_launch.py:")
    assert "reached rank 0 through all_reduce" in run.findings[0].message
    assert sorted(path.name for path in tmp_path.glob("reached-*")) == ["reached-2", "reached-3"]
    assert column(probe.open(run.path / "zoom"), "SELECT DISTINCT [rank, step] FROM records") == [[1, 3]]
    assert_same_offline(run)
    assert replay(probe.open(run.path)).blame == "inputs"


@pytest.mark.slow
def test_zoom_says_when_the_fault_does_not_come_again(tmp_path):
    def train():
        is_first = not (tmp_path / "ran").exists()
        (tmp_path / "ran").touch()
        loop(data=lambda step: batch(step) / (not is_first or step != 1))

    run = probe.ray.launch(train, 1, output=tmp_path / "run", zoom=True)
    assert verdict(run) == ("overflow", 1, [0])
    assert "did not reproduce" in run.findings[0].message


def launch_failing(train, folder, num_ranks=2, **options):
    with pytest.raises(probe.LaunchError) as error:
        probe.ray.launch(train, num_ranks, output=folder / "run", **options)
    assert alive(error.value.run) == []
    assert_same_offline(error.value.run)
    return error.value


@pytest.mark.slow
def test_a_rank_that_raises_is_named_though_its_victim_fails_too(tmp_path):
    def train():
        try:
            loop(DDP(seeded()), before=lambda step: 1 / ((rank(), step) != (1, 2)))
        finally:
            dist.destroy_process_group()

    error = launch_failing(train, tmp_path)
    assert verdict(error.run) == ("crash", 2, [1])
    assert str(error).startswith("crash at step 2: rank 1 raised ZeroDivisionError")
    assert str(error).count("Traceback") == 1 and "orchestrator" not in str(error)


@pytest.mark.slow
def test_a_rank_that_dies(tmp_path):
    def train():
        loop(DDP(seeded()), before=lambda step: os.abort() if (rank(), step) == (1, 2) else None)

    error = launch_failing(train, tmp_path)
    assert verdict(error.run) == ("crash", 2, [1])
    assert "died (SIGABRT)" in str(error)
    assert column(error.run, "SELECT max(step) FROM records WHERE rank = 1 AND role = 'updated'") == [1]


@pytest.mark.slow
def test_a_proven_deadlock_ends_the_job_without_a_timeout(tmp_path):
    error = launch_failing(lambda: dist.send(torch.ones(1), 1 - rank()), tmp_path, hang_timeout=None)
    assert verdict(error.run) == ("hang", 0, [0, 1])


@pytest.mark.slow
def test_a_late_rank_earns_a_remark_and_a_stuck_one_is_named_with_its_stack(tmp_path):
    def nap():
        time.sleep(3.2)

    def load_batch():
        threading.Event().wait()

    def train():
        for pause in (nap, load_batch):
            if rank() == 1:
                pause()
            dist.barrier()
            probe.step()

    error = launch_failing(train, tmp_path, hang_timeout=4)
    stuck, slow = error.run.findings
    assert (stuck.kind, stuck.severity, stuck.step, stuck.ranks) == ("hang", "error", 1, [1])
    assert any("in load_batch" in frame for frame in stuck.evidence["stack"])
    assert (slow.severity, slow.step, slow.ranks) == ("info", 0, [1]) and "in nap" in slow.message


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_ranks": 0}, "num_ranks must be a whole number from 1"),
        ({"num_ranks": 100_000}, "the cluster has memory for"),
        ({"num_ranks": 999, "device": "cuda"}, r"the cluster has \d+ GPUs"),
        ({"device": "gpu"}, "device can't be 'gpu'"),
        ({"train_fn": lambda: LOCK}, r"can't be sent to the ranks.*\(in LOCK\)"),
        ({"train_fn": None}, "Pass it without calling it"),
        ({"train_fn": lambda config: None}, "missing a required argument: 'config'"),
        ({"args": "text"}, r"args=\(value,\)"),
        ({"hang_timout": 5}, "Did you mean 'hang_timeout'"),
        ({"hang_timeout": -1}, "positive number of seconds"),
        ({"on_error": "stpo"}, "Did you mean 'stop'"),
        ({"framework": "jax"}, "Choose from: torch"),
        ({"ranks": "8-"}, "selects none of the job's ranks"),
        ({"zoom": "yes"}, "zoom must be"),
        ({"address": "127.0.0.1:1"}, "already connected"),
    ],
)
def test_bad_input_starts_nothing(tmp_path, options, message):
    with pytest.raises(probe.ProbeError, match=message):
        probe.ray.launch(**{"train_fn": lambda: None, "output": tmp_path / "run"} | options)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_is_taken_or_unwritable_is_left_alone(tmp_path, record):
    (tmp_path / "notes.txt").write_text("mine")
    run = record(loop)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output, message in (
        (run.path, "already holds a run"),
        (tmp_path, "is not empty"),
        (tmp_path / "notes.txt/run", "can't write"),
    ):
        with pytest.raises(probe.ProbeError, match=message):
            probe.ray.launch(lambda: None, output=output)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_an_address_where_no_ray_listens_is_refused():
    from probe.orchestrator.cluster import _check_reachable

    _check_reachable(ray.get_runtime_context().gcs_address)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(probe.ProbeError, match="can't reach Ray"):
            _check_reachable(f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(probe.ProbeError, match="is not a Ray address"):
        _check_reachable("head-node")


@pytest.mark.slow
def test_probe_run_joins_the_ray_in_ray_address_and_takes_torchruns_flags(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "helper.py").write_text("WORD = 'beside'")
    (tmp_path / "job/train.py").write_text(
        "import sys, helper\nprint(helper.WORD, __name__, sys.argv[1:])\nprint('bar\\r\\x1b[A')\nsys.exit(0)"
    )
    flags = ["--standalone", "--nnodes=1", "--nproc_per_node", 2, "--master-port", 1, "-o", "run"]
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = program("run", *flags, "-m", "job.train", "-n", 5, env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "have no effect here" in done.stderr, done.stderr
    assert "[rank 1] beside __main__ ['-n', '5']\n[rank 1] bar\n" in done.stdout and "of 2 ranks\n" in done.stdout
    assert done.stdout.endswith(f"report: {tmp_path}/run/report.html\n") and (tmp_path / "run/report.html").exists()
    assert ray.is_initialized()


@pytest.mark.slow
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_the_launching_scripts_classes_can_be_saved_and_sent_to_loader_workers(tmp_path, context):
    script = Path(commands.__file__).with_name("launching_script.py")
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = program(script, tmp_path, context, through=[sys.executable], env=environment)
    assert done.returncode == 0 and "all is as under torchrun" in done.stdout, done.stderr
