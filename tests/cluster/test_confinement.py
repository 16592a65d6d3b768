"""What an embedded launch does to the network, and what a full disk does to a job."""

import contextlib
import ipaddress
import re
import subprocess
import sys

import pytest
from hosts import ip, two_hosts, wait_until
from jobs import column, loop

import probe

LAUNCH = """
import os, pathlib, time, probe

def train():
    import torch, torch.distributed as dist
    dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1]))
    pathlib.Path("training").touch()
    while not os.path.exists("enough"):
        time.sleep(0.1)

print(probe.ray.launch(train, 2))
"""


def test_an_embedded_launch_connects_to_and_listens_on_loopback_only(tmp_path):
    with two_hosts(tmp_path) as (host, peer):
        ip("-n", host.netns, "route", "add", "default", "via", peer.address)  # which leads no further
        trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", "calls", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
        driver = host.start(*trace, sys.executable, "-c", LAUNCH)
        wait_until(lambda: (host.disk / "training").exists() or driver.poll() is not None)
        listening = [line.split()[4].rpartition(":")[0] for line in host.run("ss", "-Hlntu").splitlines()]
        (host.disk / "enough").touch()
        assert "no error found in 2 ranks" in driver.communicate()[0]
    targets = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (host.disk / "calls").read_text())
    assert listening and targets
    outside = {address for address in {*listening, *targets} if not is_loopback(address)}
    assert outside == set()


def is_loopback(text):
    return text != "*" and ipaddress.ip_address(text.strip("[]").removeprefix("::ffff:")).is_loopback


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("clears_at", [None, 300])
def test_a_full_disk_costs_records_and_not_the_job(tmp_path, cluster, clears_at):
    def train(ballast):
        def before(step):
            print("x" * 5000 * (step == 200))
            if step == 3:
                with contextlib.suppress(OSError):
                    ballast.write_bytes(bytes(2 << 20))
            if step == clears_at:
                ballast.unlink()

        return loop(num_steps=310, before=before).fc1.weight.tolist()

    with small_disk(tmp_path / "disk") as disk:
        run = probe.ray.launch(train, 1, args=(disk / "ballast",), output=disk / "run")
        assert run.results == [loop(num_steps=310).fc1.weight.tolist()]
        for judged in (run, probe.open(run.path)):
            assert judged.ok and "what was recorded" in str(judged) and "No space left" in str(judged)
        steps = column(run, "SELECT DISTINCT step FROM records WHERE role = 'updated'")
        assert {0, 1, 2} <= set(steps) and 100 not in steps and (309 in steps) == bool(clears_at)
