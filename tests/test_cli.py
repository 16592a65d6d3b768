"""The command line, and what `import probe` loads."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from jobs import batch, loop
from torch import nn

import probe
from probe._replay import replay


def command(*args):
    return subprocess.run([sys.executable, "-m", "probe", *map(str, args)], capture_output=True, text=True)


def overflowing():
    loop(data=lambda step: batch(step).sqrt())


def test_check_exits_by_the_verdict(record, tmp_path):
    assert command("check", record(loop).path).returncode == 0
    run = record(overflowing)
    done = command("check", run.path, "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout) == {"ok": False, "findings": [dataclasses.asdict(each) for each in run.findings]}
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


def test_reading_a_run_loads_neither_ray_nor_a_framework(record):
    program = f"""
import sys, probe
assert not {{"ray", "torch", "pyarrow"}} & sys.modules.keys()
probe.ray.launch, probe.attach
run = probe.open({str(record(overflowing).path)!r})
assert not run.ok and run.sql("SELECT * FROM findings").num_rows == 1
assert not {{"ray", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_name_cannot_steer_the_terminal(record):
    model = nn.Sequential()
    model.add_module("\x1b[2J'; DROP TABLE records; --", nn.Linear(8, 2))
    model[0].weight.data[0, 0] = torch.nan
    shown = str(record(lambda: loop(model)))
    assert "\\x1b[2J'; DROP TABLE records; --" in shown and "\x1b" not in shown


def test_a_wrong_query_lists_the_views(record):
    with pytest.raises(probe.ProbeError, match="The views are records, calls"):
        record(loop).sql("SELECT * FROM tensor_stats")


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
    done = command("replay", run.path)
    assert done.returncode == 2 and "can't be replayed here" in done.stderr


def test_replay_says_how_to_save_the_inputs(record):
    with pytest.raises(probe.ProbeError, match='task="overflow"'):
        replay(record(overflowing, level="op"))


@pytest.mark.parametrize("name", ["aten.from_file", "os.system", "aten.__class__", "aten.load_library"])
def test_replay_runs_nothing_but_operators(name):
    import numpy as np

    from probe.worker_hooks.torch.replay import run_operator

    with pytest.raises(probe.ProbeError, match="can't be replayed here"):
        run_operator(name, {"args": ["text"]}, {"0": np.ones(1)}, "cpu", in_float64=False)
