"""Each example finds its fault. `make wheel-check` runs the README's, and MindSpore's suite its own."""

import os
import re
import runpy
import sys

import pytest
import webhooks
from commands import command, program, torchrun
from jobs import column, only_error, verdict
from manual import CHECKOUT

import probe

pytestmark = pytest.mark.usefixtures("address")
FRAMEWORKS = CHECKOUT / "examples/frameworks"


@pytest.fixture
def output_of(monkeypatch, capsys):
    def output_of(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        try:
            runpy.run_path(str(CHECKOUT / "examples" / name), run_name="__main__")
        except SystemExit as ended:
            assert not ended.code
        return capsys.readouterr().out

    return output_of


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("divergence.py", "divergence at step 3: replicas diverge on rank 0"),
        ("hang.py", "hang at step 3: deadlock: rank 2 waits in all_reduce #4 on group 1 (hang.py:26)"),
        ("tensor_parallel.py", "difference at step 0 on ranks 0-1 in Sequential.down"),
        ("user_check.py", "the policy's entropy collapsed at step 5 on rank 1"),
    ],
)
def test_a_story(output_of, name, words):
    assert words in output_of(name)


def test_on_a_cluster(output_of, address, tmp_path):
    shown = output_of("cluster.py", address, (tmp_path / "run").as_uri())
    assert "to the pager: divergence on ranks [3]" in shown and "divergence at step 40" in shown


def test_from_msprobe():
    assert program(CHECKOUT / "examples/from_msprobe.py", through=[sys.executable]).returncode == 0
    assert (
        "overflow at step 1: a NaN first appeared on rank 0 in aten.div"
        in command("check", "probe-runs/dump_path").stdout
    )


def alert(name, **variables):
    done = program(CHECKOUT / f"examples/alerts/to_{name}.py", through=[sys.executable], env=os.environ | variables)
    assert done.returncode == 0 and "failed" not in done.stderr, done


@pytest.mark.parametrize(
    ("name", "pattern", "words"),
    [
        ("logging", "findings.log", b"overflow at step 30"),
        ("tensorboard", "logs/probe/events.*", b"findings/overflow"),
        ("prometheus", "probe.prom", b'severity="error",world="default"} 1.0'),
        ("wandb", "wandb/offline-run-*/*.wandb", b"overflow at step 30"),
    ],
)
def test_an_alert_in_a_file(tmp_path, name, pattern, words):
    alert(name, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(tmp_path))
    assert words in next(tmp_path.glob(pattern)).read_bytes()


def test_an_alert_by_webhook():
    with webhooks.server() as (url, bodies):
        alert("webhook", ALERT_URL=url, no_proxy="127.0.0.1")
    assert bodies.get_nowait()["finding"]["step"] == 30


def assert_judged(path, num_steps, fault, expected, place):
    run = probe.open(path)
    assert set(column(run, "SELECT count(*) FROM steps WHERE ended_by = 'update' GROUP BY rank")) == {num_steps}
    if fault:
        assert verdict(run) == expected and place in only_error(run).where
    else:
        assert run.findings == []


def steps_done(done):
    return int(re.search(r"steps done: (\d+)", done.stdout + done.stderr)[1])


with_and_without = pytest.mark.parametrize("fault", [[], ["--fault"]], ids=["healthy", "fault"])


@with_and_without
def test_hugging_faces_trainer(fault):
    done = command("run", "-n", 2, "-o", "run", FRAMEWORKS / "hf_trainer.py", *fault)
    assert_judged("run", steps_done(done), fault, ("overflow", 2, [1]), "transformer.h.3.mlp.act")


@with_and_without
def test_accelerate(fault):
    done = torchrun("--nproc-per-node=3", "-m", "probe", FRAMEWORKS / "accelerate_loop.py", *fault)
    assert_judged("probe-runs/accelerate_loop", steps_done(done), fault, ("divergence", 3, [0]), "learning rate")


@with_and_without
def test_lightning(fault):
    done = program("record", FRAMEWORKS / "lightning_fit.py", *fault)
    assert_judged("probe-runs/lightning_fit", steps_done(done), fault, ("overflow", 4, [1]), "lightning_fit.py:32")


@pytest.mark.parametrize(
    ("script", "expected"), [("hf_trainer.py", ("overflow", 2, [1])), ("lightning_fit.py", ("overflow", 4, [1]))]
)
def test_a_framework_with_only_the_variable(monkeypatch, script, expected):
    monkeypatch.setenv("PROBE_OUTPUT", "run")
    if script == "hf_trainer.py":
        done = torchrun("--nproc-per-node=2", FRAMEWORKS / script, "--fault")
    else:
        done = program(FRAMEWORKS / script, "--fault", through=[sys.executable])
    run = probe.open("run")
    assert verdict(run) == expected and run._stored.attempts == [0] and list(run._stored.worlds) == ["default"]
    assert f"probe: overflow at step {expected[1]}" in done.stderr


@with_and_without
def test_ray_train(output_of, fault):
    output_of("frameworks/ray_train.py", "run", *fault)
    assert_judged("run", 4, fault, ("collective_mismatch", 3, [2]), "ray_train.py:35")


def test_a_script_that_spawns_its_ranks(tmp_path):
    (tmp_path / "spawns.py").write_text(f"""
import sys, torch, torch.distributed as dist
sys.path.append({str(CHECKOUT / "tests" / "helpers")!r})
from jobs import batch, loop, seeded

def main(rank):
    dist.init_process_group("gloo", "file://{tmp_path}/store", None, 2, rank)
    loop(torch.nn.parallel.DistributedDataParallel(seeded()), data=lambda step: batch(step) / ((rank, step) != (1, 1)))
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    assert program("spawns.py").returncode == 0
    assert_judged("probe-runs/spawns", 3, True, ("overflow", 1, [1]), "the input of Net")
