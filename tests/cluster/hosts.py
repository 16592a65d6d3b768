"""Hosts on one machine, each with its own network, name, process ids and disk. No route leads out of them."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def ip(*args):
    return subprocess.run(["ip", *map(str, args)], check=True, capture_output=True, text=True).stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class Host:
    """Every host sees its own `disk` at the path `mounted`."""

    def __init__(self, number, folder):
        self.name, self.address, self.netns = f"host{number}", f"10.77.0.{number + 1}", f"probe-{os.getpid()}-{number}"
        self.disk, self.mounted = folder / self.name, folder / "disk"
        self._hosts_file, self._processes = folder / "hosts", []
        for path in (self.disk / "tmp", self.mounted):
            path.mkdir(parents=True, exist_ok=True)
        # With this file in HOME, Ray's head does not ask a metadata service which cloud it is in.
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        self.environment = {
            name: value for name, value in inherited.items() if not name.startswith(("RAY_", "XDG_", "PROBE_"))
        }
        self.environment |= {"HOME": str(self.mounted), "PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        self.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled"}

    def boot(self):
        ip("netns", "add", self.netns)
        ip("-n", self.netns, "link", "set", "lo", "up")
        script = (
            'hostname "$0" && mount --bind "$1" "$2" && mount --bind "$3" /etc/hosts && mount --bind "$2/tmp" /var/tmp '
            "&& echo up && while :; do sleep 1000 & wait; done"
        )
        apart = ["unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", script]
        command = ["ip", "netns", "exec", self.netns, *apart, self.name, self.disk, self.mounted, self._hosts_file]
        self._processes.append(machine := subprocess.Popen(command, stdout=subprocess.PIPE))
        assert machine.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(machine.pid).children()

    def start(self, *command, environment=(), **options):
        enter = [
            "nsenter",
            f"--target={self._init.pid}",
            "--net",
            "--uts",
            "--pid",
            "--mount",
            f"--wdns={self.mounted}",
        ]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        process = subprocess.Popen([*enter, *map(str, command)], env=self.environment | dict(environment), **options)
        self._processes.append(process)
        return process

    def run(self, *command, **options):
        process = self.start(*command, **options)
        output = process.communicate(timeout=200)[0]
        assert process.returncode == 0, output
        return output

    def link(self, state):
        ip("-n", self.netns, "link", "set", "eth0", state)

    def power_off(self):
        with contextlib.suppress(psutil.NoSuchProcess, AttributeError):
            self._init.kill()
        for process in self._processes:
            process.kill()
            process.wait()
        subprocess.run(["ip", "netns", "delete", self.netns], capture_output=True)


@contextlib.contextmanager
def two_hosts(folder):
    hosts = [Host(number, folder) for number in range(2)]
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{host.address} {host.name}\n" for host in hosts))
    try:
        for host in hosts:
            host.boot()
        ip("-n", hosts[0].netns, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", hosts[1].netns)
        for host in hosts:
            ip("-n", host.netns, "address", "add", f"{host.address}/24", "dev", "eth0")
            host.link("up")
        yield hosts
    finally:
        for host in hosts:
            host.power_off()
