"""A script that has no Ray of its own: probe starts one, keeps it on loopback and quiet, and stops it."""

import ipaddress
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import probe

pytestmark = pytest.mark.slow

SCRIPT = """
import logging, os, pathlib, sys, time
import probe, ray, torch
import beside

def train(factor):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(10**6):
        model(torch.ones(2)).sum().backward()
        torch.distributed.all_reduce(torch.ones(1))
        optimizer.step()
        if step == 3:
            pathlib.Path("training").touch()
        time.sleep(0.01)

def settings():
    return logging.getLogger("ray").level, ray._private.worker.print_to_stdstream, os.getenv("RAY_BACKEND_LOG_LEVEL")

def find_and_die():
    print(beside.WORD)
    os._exit(1)

before = settings()
try:
    probe.ray.launch(find_and_die, 1, output="first")
except probe.LaunchError as error:
    print(error.run.findings[0].kind, ray.is_initialized(), settings() == before)
print("second launch", file=sys.stderr)
probe.ray.launch(train, 2, args=(2,), output="second")
"""


def test_two_launches_are_quiet_stay_on_loopback_and_end_at_ctrl_c(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # On its first start under a home folder, Ray makes a token and says so.
    (tmp_path / "home").mkdir()
    environment["HOME"] = str(tmp_path / "home")
    script = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not (tmp_path / "training").exists():
            assert script.poll() is None
            time.sleep(0.1)
        children = psutil.Process(script.pid).children(recursive=True)
        connections = [connection for child in children for connection in child.net_connections()]
        ends = [end for connection in connections for end in (connection.laddr, connection.raddr) if end]
        addresses = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends}
        assert addresses and all(address.is_loopback for address in addresses)
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children)
    finally:
        if script.poll() is None:
            os.killpg(script.pid, signal.SIGINT)
        output, errors = script.communicate()
    assert output == "[rank 0] found\ncrash False True\n"
    before_ctrl_c = errors.partition("Traceback (most recent call last):")[0]
    assert [line for line in before_ctrl_c.splitlines() if not line.startswith("probe: ")] == ["second launch"]
    assert errors.endswith("KeyboardInterrupt\n")
    assert script.returncode == -signal.SIGINT
    left = psutil.wait_procs(children, timeout=20)[1]
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    run = probe.open(tmp_path / "second")
    assert run.ok and "until the job was interrupted" in str(run)
    assert run.sql("SELECT DISTINCT rank FROM records WHERE step = 2 AND role = 'updated'").num_rows == 2
