"""A script that has no Ray of its own: probe starts one, keeps it on loopback, and stops it."""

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
import pathlib, sys, time
import probe, torch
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

print(probe.ray.launch(lambda: beside.WORD, 1, output="first").results, sys.modules["ray"].is_initialized())
probe.ray.launch(train, 2, args=(2,), output="second")
"""


def test_two_launches_loopback_only_and_ctrl_c(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    script = subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not (tmp_path / "training").exists():
            assert script.poll() is None
            time.sleep(0.1)
        children = psutil.Process(script.pid).children(recursive=True)
        ends = [
            end for child in children for each in child.net_connections() for end in (each.laddr, each.raddr) if end
        ]
        addresses = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends}
        assert addresses and all(address.is_loopback for address in addresses)
        assert not any("dashboard.py" in " ".join(child.cmdline()) for child in children)
    finally:
        if script.poll() is None:
            os.killpg(script.pid, signal.SIGINT)
        output = script.communicate()[0]
    assert "['found'] False" in output
    assert script.returncode == -signal.SIGINT
    left = psutil.wait_procs(children, timeout=20)[1]
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    run = probe.open(tmp_path / "second")
    assert run.ok and "until the job was interrupted" in str(run)
    assert run.sql("SELECT DISTINCT rank FROM records WHERE step = 2 AND role = 'updated'").num_rows == 2
