"""Runs many jobs of one training stack for the price of two imports: one bare, and one under `PROBE_OUTPUT`."""

import json
import os
import select
import subprocess
import sys

import psutil
from harness import ENVIRONMENT, HERE, TIMEOUT_S, Job, free_port, kill_tree
from programs.losses import read_losses

import probe


class Preloaded:
    """Has the `modules` imported, in processes that fork the jobs' ranks. `folder` is for its own files."""

    def __init__(self, folder, modules):
        self._folder = folder
        self._modules = modules
        self._servers = {}
        # probe reads its variables as Python starts, so they name this link, which leads to each job's folder in turn.
        self._current = folder / "current"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for is_recorded in list(self._servers):
            self._stop(is_recorded)

    def run_job(self, folder, program, *args, ranks, level=None, fails=False):
        """As `harness.run_job`."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "probe.toml").write_text("" if level in (None, "auto") else f'level = "{level}"\n')
        self._current.unlink(missing_ok=True)
        self._current.symlink_to(folder)
        argv = [str(HERE / "programs" / program), *map(str, args)]
        codes = self._ask(level is not None, {"folder": str(folder), "argv": argv, "ranks": ranks, "port": free_port()})
        output = (folder / "output.txt").read_text(errors="replace")
        assert codes is not None, f"the job has not ended:\n{output}"
        assert any(codes) == fails, output
        run = probe.open(folder / "run") if level else None
        return Job(read_losses(output), output, run)

    def _ask(self, is_recorded, job):
        if is_recorded not in self._servers:
            self._servers[is_recorded] = self._start(is_recorded)
        server = self._servers[is_recorded]
        print(json.dumps(job), file=server.stdin, flush=True)
        if not select.select([server.stdout], [], [], TIMEOUT_S)[0]:
            self._stop(is_recorded)
            return None
        answer = server.stdout.readline()
        assert answer, "the fork server has ended; its error is in the captured output"
        return json.loads(answer)

    def _start(self, is_recorded):
        environment = os.environ | ENVIRONMENT
        if is_recorded:
            environment["PROBE_OUTPUT"] = str(self._current / "run")
            environment["PROBE_CONFIG"] = str(self._current / "probe.toml")
        command = [sys.executable, str(HERE / "fork_server.py"), *self._modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return psutil.Popen(command, cwd=self._folder, env=environment, **pipes)

    def _stop(self, is_recorded):
        with self._servers.pop(is_recorded) as server:
            kill_tree(server)
