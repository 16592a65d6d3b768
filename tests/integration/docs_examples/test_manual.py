"""Every command and snippet of the manual and of `--help` is run, with fewer ranks, among small runs and scripts.

The script takes the logarithm of a negative number in step 2, and each command must give the verdict that follows.
"""

import ast
import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import manual
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import tomli
from commands import command, program, torchrun
from forked import run_ranks
from jobs import verdict

import probe
from probe import cli

TRAIN = """
import torch
import torch.distributed as dist


@torch.library.custom_op("my_package::log", mutates_args=())
def log(x: torch.Tensor) -> torch.Tensor:
    return x.log()


class Gate(torch.nn.Module):
    def forward(self, x):
        return log(x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.head = Gate(), torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.gate(x))


def train():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        model(torch.rand(2, 4) - int(step == 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.is_initialized():
            dist.barrier()
"""
SCRIPT = "import sys\nsys.path.insert(0, {folder!r})\nfrom my_package.ops import train\ntrain()\n"
# MindSpore's page is followed in its own environment, and Ascend's with the stand-in.
PAGES = [page for page in manual.PAGES if page.name not in ("mindspore.md", "ascend.md")]
HELP = [
    line.strip()
    for name in cli._COMMANDS
    for line in command(name, "--help").stdout.partition("Examples:")[2].splitlines()
]
# That one would change the user's shell.
COMMANDS = [
    line for line in manual.distinct([*manual.commands(PAGES), *filter(None, HELP)]) if "--install-" not in line
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "my_package").mkdir()
    (folder / "my_package/ops.py").write_text(TRAIN)
    for name in ("train.py", "my_package/train.py"):
        (folder / name).write_text(SCRIPT.format(folder=str(folder)))
    options = {"level": "op", "task": "overflow", "monitors": 1, "save": "gate"}
    run_ranks(lambda: runpy.run_path(str(folder / "train.py")) and None, 2, folder / "runs/a", **options)
    for name in ("runs/single", "runs/tp2", "runs/bf16", "runs/fp32", "probe-runs/train"):
        shutil.copytree(folder / "runs/a", folder / name)
    for name in ("dump_path", "golden"):
        assert command("export", folder / "runs/a", "--format", "msprobe", "-o", folder / name).returncode == 0
    return folder


@pytest.fixture(autouse=True)
def workplace(originals, address, tmp_path, monkeypatch):
    monkeypatch.setattr("probe._follow.DEFAULT_WAIT_S", 0)
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)


def option(args, name, default=None):
    return args[args.index(name) + 1] if name in args else default


def assert_overflow(run, ranks, place="Model.gate"):
    """What every run of `TRAIN` must give."""
    assert verdict(run) == ("overflow", 2, ranks)
    assert place in run.findings[0].where


def assert_tells_overflow(done, ranks):
    assert done.returncode == 1, done
    assert re.match(rf"overflow at step 2\b.* on {ranks} in .*(Model\.gate|my_package\.log)", done.stdout), done


def assert_identical(done):
    """All the stored runs are copies of one, and so are the dumps."""
    assert done.returncode == 0, done
    assert re.match(r"(bit-identical|identical as dumped) in \d+ tensors", done.stdout), done


def check_run(args, done):
    if "--steps" in args:  # it leaves out the step with the NaN
        assert done.returncode == 0 and "no error found in what was recorded of 1 rank" in done.stdout, done
    else:
        assert_tells_overflow(done, "rank 0")
    if option(args, "--task") == "self_check":
        assert re.search(r"self-check ran \d+ calls again", done.stdout), done


def check_record(args, done):
    """The exit code is the script's own, and the verdict is in the run."""
    folder = option(args, "-o", "probe-runs/train")
    assert done.returncode == 0 and f"probe check {Path(folder).absolute()}" in done.stderr, done
    run = probe.open(folder)
    if "--steps" in args:
        assert [(finding.kind, finding.severity) for finding in run.findings] == [("missing_records", "info")]
    else:
        assert_overflow(run, [0])


def check_check(args, done):
    if "--json" in args:
        told = json.loads(done.stdout)
        first = told["findings"][0]
        assert (done.returncode, told["ok"]) == (1, False), done
        assert (first["kind"], first["step"], first["ranks"]) == ("overflow", 2, [0, 1])
    else:
        assert_tells_overflow(done, "ranks 0-1")


def check_compare(args, done):
    assert_identical(done)


def check_report(args, done):
    has_reference = len(args) > 1 and not any(arg.startswith("-") for arg in args[:2])
    if has_reference:
        assert_identical(done)
    else:
        assert_tells_overflow(done, "ranks 0-1")
    page = Path(done.stdout.rpartition("report: ")[2].strip())
    assert "</html>" in page.read_text()


def check_replay(args, done):
    assert done.returncode == 1 and "the inputs are to blame" in done.stdout, done


def check_query(args, done):
    assert done.returncode == 0, done
    if len(args) == 1:
        assert {"records", "aligned", "series", "findings"} <= set(re.findall(r"\w+", done.stdout))
        return
    rows = probe.open(args[0]).sql(args[1])
    if "-o" in args:
        assert pq.read_table(option(args, "-o")).num_rows == rows.num_rows > 0
    else:
        values = [value for row in rows.to_pylist() for value in row.values()]
        assert all(str(word) in done.stdout for word in [*rows.column_names, *values]), done


def check_export(args, done):
    output = Path(option(args, "-o"))
    assert (done.returncode, done.stdout) == (0, f"wrote {output}\n"), done
    if option(args, "--format") == "perfetto":
        assert any("barrier" in event["name"] for event in json.loads(output.read_text())["traceEvents"])
    elif option(args, "--format") == "tensorboard":
        assert sorted(path.parent.name for path in output.glob("*/events.*")) == ["rank0", "rank1"]
    else:
        assert_overflow(probe.open(output), [0, 1], "my_package.log")


def check_import(args, done):
    assert done.returncode == 0, done
    assert_overflow(probe.open(option(args, "-o")), [0, 1], "my_package.log")


# By command, what it must give. Each takes the arguments after the command's name, and the ended process.
CHECKS = {
    "run": check_run,
    "record": check_record,
    "check": check_check,
    "compare": check_compare,
    "report": check_report,
    "replay": check_replay,
    "query": check_query,
    "export": check_export,
    "import": check_import,
}


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(line, address):
    first, *args = shlex.split(line.replace("head:6379", address).replace("python -m probe", "probe record"))
    name = "record" if first == "torchrun" else args[0]
    if len(args) == 1:  # only its name is mentioned
        done = command(name, "--help")
        assert done.returncode == 0 and f"probe {name} " in done.stdout, done
        return
    if "-o" in args or name == "record":
        shutil.rmtree(option(args, "-o", "probe-runs/train"), ignore_errors=True)
    if first == "torchrun":
        done = torchrun(*args)
    elif name == "replay":  # the operator is unknown until it is imported
        done = program(*args, "--import", "my_package.ops")
    elif name == "record" or "--working-dir" in args:
        done = program(*args)
    else:
        done = command(*args)
    assert "Traceback" not in done.stdout + done.stderr, done
    CHECKS[name](args[1:], done)


@pytest.mark.parametrize("line", manual.commands(PAGES, "PROBE_OUTPUT=/"))
def test_a_command_with_the_variable(line, monkeypatch):
    _, first, *args = shlex.split(line)
    monkeypatch.setenv("PROBE_OUTPUT", "runs/new")
    done = torchrun(*args)
    assert first == "torchrun" and done.returncode == 0 and "probe: overflow at step 2" in done.stderr, done
    assert_overflow(probe.open("runs/new"), [0])


@pytest.mark.parametrize("line", manual.commands(PAGES, "tensorboard "))
def test_tensorboard_shows_the_monitors(line):
    assert command("run", "-n", 1, "--monitors", 1, "train.py").returncode == 1
    *_, flag, pattern = shlex.split(line)
    args = ["-m", "tensorboard.main", flag, *Path().glob(pattern), "--port=0", "--host=127.0.0.1", "--load_fast=false"]
    with subprocess.Popen([sys.executable, *args], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for text in server.stderr if (found := re.search(r"http://127\S+", text)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while not (tags := json.load(opener.open(f"{address}data/plugin/scalars/tags"))):
                time.sleep(0.2)
        finally:
            server.terminate()
    assert any("Model.head.weight" in tag for tag in tags["rank0"])


ON_AN_NPU = """
import sys
from probe import cli
from probe.orchestrator.cluster import embedded

with embedded(resources={"NPU": 1}):
    for line in sys.argv[1:]:
        sys.argv = line.split()
        try:
            cli.main()
        except SystemExit as ended:
            assert not ended.code
"""


def test_the_commands_for_ascend_with_the_stand_in():
    lines = manual.commands([manual.CHECKOUT / "docs/ascend.md"])
    lines = [line.replace("npu_fusion_attention", "npu_silu") for line in lines]
    Path("train.py").write_text("from test_npu import train\ntrain(reduce=True)\n")
    folders = ["tests/hardware/on_ascend/double", "tests/hardware/on_ascend", "tests/helpers"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(str(manual.CHECKOUT / folder) for folder in folders)}
    del variables["RAY_ADDRESS"]
    done = program("-c", ON_AN_NPU, *lines, through=[sys.executable], env=variables)
    assert done.returncode == 0 and done.stdout.count("no error found in") == len(lines) == 2, done
    assert list(Path("probe-runs").glob("*/kernels/**/*.tar"))


# By their start, the commands that are not run here, and where they are.
NOT_RUN_HERE = {
    "make ": "CI, and the benchmarks",
    "pip install ": "make wheel-check, and make install-mindspore",
    "ray job submit --working-dir": "tests/cluster, whose Ray has a job server",
    "ray job submit --runtime-env-json": "nowhere: OpenRLHF needs GPUs",
    "python -m verl.trainer.main_ppo": "nowhere: it needs GPUs",
}


def test_no_command_of_a_shell_block_is_overlooked():
    starts = (*manual.PROGRAMS, "PROBE_OUTPUT=/", "tensorboard ", *NOT_RUN_HERE)
    lines = [line for block in manual.blocks("sh", manual.PAGES) for line in block.splitlines()]
    assert lines and [line for line in lines if not line.startswith(starts)] == []


def run_snippet(text, names):
    """Like `exec`, but it returns the value of each statement that is an expression, as a notebook shows them."""
    values = []
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Expr):
            values.append(eval(ast.unparse(statement), names))
        else:
            exec(ast.unparse(statement), names)
    return values


def check_value(value):
    """Of an expression in a snippet."""
    if isinstance(value, probe.Run):
        assert_overflow(value, [0, 1] if value.path.name == "a" else [0])
        assert "check_failed" not in [finding.kind for finding in value.findings]
    elif isinstance(value, contextlib.AbstractContextManager):  # `attach` reads its options only when it is entered
        with value:
            pass
    elif isinstance(value, ds.Dataset):
        assert value.count_rows() == probe.open("runs/a").records().count_rows() > 0
    elif isinstance(value, pa.Table):  # the model has no attention, so it has no series of it
        assert value.column_names[:2] == ["step", "rank"]
        assert value.num_rows == (0 if "value" in value.column_names else 3 * 2)
    elif isinstance(value, np.ndarray):
        assert value.shape == (2, 4) and np.isnan(value).all()
    else:
        assert value is None, "say here what this value must be"


def stored_runs():
    return {path.parent for path in Path().rglob("manifest.json") if path.parent.name != "zoom"}


@pytest.mark.parametrize("snippet", manual.blocks("python", PAGES), ids=lambda text: text[:40])
def test_a_snippet(snippet, address, tmp_path, capsys):
    text = manual.smaller(snippet).replace("head:6379", address)
    text = re.sub(r'"s3://.*?"', repr((tmp_path / "bucket").as_uri()), text)
    given = f"""
import probe, pyarrow.dataset, runpy
run, output = probe.open("runs/a"), "runs/new"
train_fn = lambda: runpy.run_path({str(tmp_path / "train.py")!r}) and None
"""
    earlier_runs = stored_runs()
    if "runtime_env" in text:  # which must be given as Ray connects
        done = program("-c", given + text, through=[sys.executable])
        assert done.returncode == 0, done.stderr
    else:
        for value in run_snippet(given + text, {}):
            check_value(value)
    if "launch(" in text:
        (folder,) = stored_runs() - earlier_runs
        assert_overflow(probe.open(folder), [0], "my_package.log" if "zoom=True" in text else "Model.gate")
    printed = capsys.readouterr().out
    if "print(run)" in text:
        assert printed.startswith("overflow at step 2"), printed
    if "print(comparison)" in text:
        assert printed.startswith("bit-identical in "), printed


@pytest.mark.parametrize("text", manual.blocks("toml", PAGES), ids=lambda text: text[:20])
def test_a_file(text):
    Path("file.toml").write_text(text)
    if "on_error" in text:
        variables = {"PROBE_OUTPUT": "runs/new", "PROBE_CONFIG": "file.toml"}
        done = program("train.py", through=[sys.executable], env=os.environ | variables)
        assert done.returncode == 1 and "stopped: overflow at step 2" in done.stderr and any(Path("logs").iterdir())
    elif text.startswith("["):
        with probe.attach("runs/new", config="file.toml"):
            runpy.run_path("train.py")
        assert_overflow(probe.open("runs/new"), [0])
    else:
        comparison = probe.compare("runs/a", "runs/single", names="file.toml")
        assert comparison.ok and comparison.table.num_rows, str(comparison)


def test_what_is_named_exists():
    targets = re.findall(r"^([\w-]+):", (manual.CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert {line.split()[1] for line in manual.commands(manual.PAGES, "make ")} <= set(targets)
    extras = tomli.loads((manual.CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"\[(\w+)\]", "\n".join(manual.commands(manual.PAGES, "pip ")))
    assert named and set(named) <= extras.keys()
    for page in manual.PAGES:
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                page,
                anchor,
            )
