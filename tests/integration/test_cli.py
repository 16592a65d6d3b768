"""The command line, and what `import probe` loads."""

import csv
import dataclasses
import io
import json
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
from commands import PROBE, command, on_a_terminal, program
from jobs import batch, loop
from run_builder import RunBuilder
from torch import nn

import probe
from probe._replay import replay


def overflowing():
    loop(data=lambda step: batch(step).sqrt())


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    with probe.attach(path := tmp_path_factory.mktemp("healthy")):
        loop()
    return path


def test_check_exits_by_the_verdict(record, healthy, tmp_path):
    assert command("check", healthy).returncode == 0
    run = record(overflowing)
    done = command("check", run.path, "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout) == {"ok": False, "findings": [dataclasses.asdict(found) for found in run.findings]}
    done = command("check", tmp_path / "nowhere")
    assert (done.returncode, done.stdout) == (2, "") and len(done.stderr.splitlines()) == 1


def test_compare_exits_by_the_verdict(record, tmp_path):
    reference, other = record(loop).path, record(lambda: loop(data=lambda step: batch(step + 1))).path
    assert command("compare", reference, reference, "-o", tmp_path / "table.csv").returncode == 0
    assert (tmp_path / "table.csv").read_text(encoding="utf-8-sig").startswith("world,step,")
    done = command("compare", other, reference, "--json")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["evidence"]["cause"]) == (1, "data")
    done = command("compare", other, reference, "-o", "table.txt")
    assert (done.returncode, done.stdout) == (2, "") and len(done.stderr.splitlines()) == 1


def test_report_writes_a_run_or_a_comparison(record, tmp_path):
    run, reference = record(overflowing).path, record(loop).path
    done = command("report", run)
    assert done.returncode == 1 and done.stdout.endswith(f"report: {run}/report.html\n")
    assert "<h1>overflow at step 0" in (run / "report.html").read_text()
    assert command("report", reference, reference, "--steps", "1", "-o", tmp_path / "same.html").returncode == 0
    assert "bit-identical in" in (tmp_path / "same.html").read_text()


def test_a_query_has_the_same_rows_in_every_format(healthy, tmp_path):
    path = healthy
    sql = "SELECT step, '=[red]é' AS text, 'nan'::DOUBLE AS odd FROM steps WHERE ended_by = 'update' ORDER BY step"
    assert command("query", path, sql).stdout.split("\n")[:2] == ["step  text     odd", "   0  =[red]é  nan"]
    expected = [{"step": step, "text": "=[red]é", "odd": "NaN"} for step in range(3)]
    assert json.loads(command("query", path, sql, "--json").stdout) == expected
    lines = list(csv.reader(io.StringIO(command("query", path, sql, "--format", "csv").stdout)))
    assert lines == [["step", "text", "odd"], *([str(step), "'=[red]é", "nan"] for step in range(3))]
    piped = command("query", path, sql, "--format", "parquet").stdout.encode(errors="surrogateescape")
    assert command("query", path, sql, "-o", tmp_path / "rows.parquet").returncode == 0
    for source in (io.BytesIO(piped), tmp_path / "rows.parquet"):
        assert pq.read_table(source)["step"].to_pylist() == [0, 1, 2]


def test_every_view_that_is_listed_can_be_queried(healthy):
    run = probe.open(healthy)
    listed = json.loads(command("query", run.path, "--json").stdout)
    assert {"records", "aligned", "series", "findings"} <= {row["view"] for row in listed}
    for row in listed:
        assert ", ".join(run.sql(f"SELECT * FROM {row['view']}").column_names) == row["columns"]


def test_scalars_and_coverage_are_tables_like_any_other(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = RunBuilder(num_ranks=2)
    for rank in job.ranks:
        for step in range(2):
            rank.log(reward=rank.number + step / 2)
            rank.end_step(signals=["gradients", "weights"])
    path = job.write()

    views = [row["view"] for row in json.loads(command("query", path, "--json").stdout)]
    assert {"scalars", "coverage"} <= set(views)
    sql = "SELECT name, value, signals FROM scalars JOIN coverage USING (rank, step) WHERE rank = 1 AND step = 1"
    expected = [{"name": "reward", "value": 1.5, "signals": ["gradients", "weights"]}]
    assert probe.open(path).sql(sql).to_pylist() == expected
    assert json.loads(command("query", path, sql, "--json").stdout) == expected
    for suffix in ("parquet", "csv", "xlsx"):
        assert command("query", path, sql, "-o", tmp_path / f"rows.{suffix}").returncode == 0
    assert pq.read_table(tmp_path / "rows.parquet").to_pylist() == expected

    assert command("export", path, "--format", "tensorboard", "-o", tmp_path / "board").returncode == 0
    board = EventAccumulator(str(tmp_path / "board/rank1")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("scalars/reward")] == [(0, 1.0), (1, 1.5)]


def test_a_run_of_format_1_has_the_newer_tables_with_no_rows(request):
    run = probe.open(request.config.rootpath / "tests/fixtures/format-1")
    assert run.sql("FROM scalars").num_rows == run.sql("FROM coverage").num_rows == 0


@pytest.mark.slow
def test_styles_are_for_a_terminal_and_a_reader_may_leave(record):
    path = record(overflowing).path
    assert "\x1b[1m" in on_a_terminal("query", path, "SELECT 1 AS one")
    assert "is not for a terminal" in on_a_terminal("query", path, "SELECT 1", "--format", "parquet")
    for args, code in ((["check", path], 1), (["query", path, "-", "--format", "csv"], 0)):
        gone, pipe = os.pipe()
        os.close(gone)
        done = subprocess.run([*PROBE, *args], input=b"FROM records", stdout=pipe, stderr=subprocess.PIPE)
        os.close(pipe)
        assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chek RUN", "Did you mean 'check'"),
        ("check RUN --attempt 7", "attempt 7"),
        ("check RUN/records", "records"),
        ("query RUN SELEKT", "The views are"),
        ("query RUN FROM(steps) --format yaml", "Choose from"),
        ("query RUN FROM(steps) --json -o a.csv", "both csv and json"),
        ("report RUN -o page.pdf", "ends in .html"),
        ("report RUN -o RUN/manifest.json/page.html", "can't write"),
        ("report RUN --steps 1", "are for a comparison"),
        ("export RUN --format perfeto -o a.json", "Did you mean 'perfetto'"),
        ("export RUN --format perfetto --steps 90- -o a.json", "no times of those ranks and steps"),
        ("export RUN --format tensorboard -o a", "--monitors 10"),
        ("import RUN -o a", "dump"),
        ("run nowhere.py", "is not a file"),
        ("run -m no_such.module", "there is no module"),
        ("run -n 2 --nproc-per-node 2 -m json", "both set the number of ranks"),
        ("run --nnodes 1:4 -m json", "not elastic"),
        ("run --nnodes 2 -m json", "need a Ray cluster"),
        ("run --max_restarts 3 -m json", "never restarts"),
        ("run --nproc-per-node many -m json", "Give a number"),
        ("record --level ops -m json", "Did you mean 'op'"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(healthy, tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    done = command(*line.replace("RUN", str(healthy)).split())
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", []) and words in done.stderr


def test_version_and_completion():
    assert command("--version").stdout == f"probe {probe.__version__}\n"
    asked = {"_PROBE_COMPLETE": "complete_bash", "COMP_CWORD": "1", "COMP_WORDS": "probe re"}
    assert program(env=os.environ | asked).stdout.split() == ["record", "report", "replay"]
    asked |= {"COMP_CWORD": "2", "COMP_WORDS": "probe check --f"}
    assert program(env=os.environ | asked).stdout.split() == ["--follow"]


def test_reading_a_run_loads_neither_ray_nor_a_framework(record):
    script = f"""
import sys, probe
assert not {{"ray", "torch", "pyarrow"}} & sys.modules.keys()
probe.ray.launch, probe.attach
run = probe.open({str(record(overflowing).path)!r})
assert not run.ok and run.sql("SELECT * FROM findings").num_rows == 1
assert not {{"ray", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_rank_does_not_wait_for_libraries_that_it_does_not_need():
    script = """
import sys, probe.orchestrator.worker, probe.worker_hooks.torch.adapter
assert not {"duckdb", "jinja2", "ml_dtypes", "plotly", "tensorboardX", "typer"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_name_cannot_steer_the_terminal(record):
    model = nn.Sequential()
    model.add_module("\x1b[2J'; DROP TABLE records; --", nn.Linear(8, 2))
    model[0].weight.data[0, 0] = torch.nan
    shown = str(record(lambda: loop(model)))
    assert "\\x1b[2J'; DROP TABLE records; --" in shown and "\x1b" not in shown


def test_a_wrong_query_lists_the_views(healthy):
    with pytest.raises(probe.ProbeError, match="The views are records, calls"):
        probe.open(healthy).sql("SELECT * FROM tensor_stats")


@pytest.mark.parametrize(
    ("spoil", "blame"),
    [
        (lambda x: x.log(), "inputs"),
        (lambda x: (x.half() * 300).square().float(), "precision"),
        (lambda x: (x * 1e6).to(torch.float16).float(), "precision"),
        (lambda x: torch.cat([x[:1].neg().abs_().neg_().sqrt_(), x[1:]]), "inputs"),
    ],
)
def test_replay_tells_inputs_from_precision(record, spoil, blame):
    run = record(lambda: loop(data=lambda step: spoil(batch(step))), level="op", task="overflow")
    assert replay(run).blame == blame


def test_replay_tells_a_fault_that_does_not_come_again(record):
    calls = []

    @torch.library.custom_op("probe_tests::flaky", mutates_args=())
    def flaky(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x * (torch.nan if len(calls) == 2 else 1)

    run = record(lambda: loop(data=lambda step: flaky(batch(step))), level="op", task="overflow")
    assert replay(run).blame == "not reproduced"
    done = program("replay", run.path)
    assert done.returncode == 2 and "can't be replayed here" in done.stderr


def test_replay_says_how_to_save_the_inputs(record):
    with pytest.raises(probe.ProbeError, match='task="overflow"'):
        replay(record(overflowing, level="op"))


@pytest.mark.parametrize("name", ["aten.from_file", "os.system", "aten.__class__", "aten.load_library"])
def test_replay_runs_nothing_but_operators(name):
    import numpy as np

    from probe.worker_hooks.torch.replay.operator_replay import run_operator

    with pytest.raises(probe.ProbeError, match="can't be replayed here"):
        run_operator(name, {"args": ["text"]}, {"0": np.ones(1)}, "cpu", in_float64=False)


def test_a_job_that_trains_nothing_is_not_called_clean(record):
    assert "the job called no module, optimizer or collective" in str(record(lambda: torch.ones(2).sum()))


def test_following_tells_of_a_fault_while_the_job_runs(tmp_path):
    args = [*PROBE, "check", "--follow", tmp_path / "run"]
    with subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        assert "following the job" in follower.stderr.readline()
        with probe.attach(tmp_path / "run"):
            loop(data=lambda step: batch(step) / (step != 1))
            assert follower.stderr.readline().startswith("probe: overflow at step 1") and follower.poll() is None
        out, err = follower.communicate()
    assert follower.returncode == 1 and out.startswith("overflow at step 1") and "probe: overflow" not in err
