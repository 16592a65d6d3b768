"""One rank. `train_fn` runs on the actor's main thread, where alone signal handlers can be set."""

import contextlib
import faulthandler
import functools
import io
import itertools
import os
import socket
import sys
import threading
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from probe.orchestrator import ray_context, script_module, script_pickling
from probe.orchestrator.aggregator_client import AggregatorClient
from probe.orchestrator.coordinator_client import CoordinatorClient
from probe.orchestrator.job import Job
from probe.orchestrator.placement import RESOURCES, VISIBLE_DEVICES
from probe.orchestrator.rank_output import LaunchedRankOutput, sees_launcher_folder
from probe.storage.layout import RankFiles
from probe.storage.reader.liveness import LAUNCHER_KILLED
from probe.utils.logs import get_logger
from probe.worker_hooks import framework
from probe.worker_hooks.capture.communication import describe_error
from probe.worker_hooks.framework import Rendezvous
from probe.worker_hooks.session import Session

logger = get_logger(__name__)


@dataclass(frozen=True)
class Location:
    """Where Ray has put a worker."""

    node: str
    host: str
    address: str
    device_ids: list[str]
    # Whether it can write to the launcher's folder of the run.
    sees_launcher_folder: bool


@dataclass(frozen=True)
class RankAssignment:
    """A worker's rank in the job and on its node, and where it meets the others."""

    rank: int
    local_rank: int
    node_rank: int
    # The devices of this job's ranks on the node, in the order of their local ranks.
    node_devices: list[list[str]]
    num_nodes: int
    rendezvous: Rendezvous

    @property
    def visible_devices(self) -> list[str]:
        """All of this job's on the node, each once."""
        return list(dict.fromkeys(itertools.chain.from_iterable(self.node_devices)))

    @property
    def device_index(self) -> int:
        """The local rank, unless ranks have several devices or share one."""
        own = self.node_devices[self.local_rank]
        if not own:
            return 0
        return self.visible_devices.index(own[0])


@dataclass(frozen=True)
class Receivers:
    """The actors that a rank sends to. The last two are None where the job has none."""

    coordinator: Any
    aggregator: Any
    files: Any


@dataclass(frozen=True)
class Outcome:
    """How a rank's `train_fn` ended, and whether all of its rows reached the coordinator."""

    pickled_result: bytes | None
    has_raised: bool
    was_streamed: bool


class Worker:
    """The Ray actor that is one rank."""

    def __init__(self) -> None:
        self._outcome = Outcome(None, has_raised=True, was_streamed=False)

    def locate(self, job: Job, run_folder: Path) -> Location:
        """Tell where this worker runs, so that ranks can be numbered by node and device."""
        context = ray.get_runtime_context()
        device_ids = list(context.get_accelerator_ids().get(RESOURCES.get(job.device, ""), []))
        address = ray.util.get_node_ip_address()
        return Location(
            context.get_node_id(), socket.gethostname(), address, device_ids, sees_launcher_folder(run_folder, job)
        )

    def outcome(self) -> Outcome:
        return self._outcome

    def open_rendezvous(self, is_one_node: bool) -> Rendezvous:
        """Choose the rendezvous, on rank 0. It holds the socket from now on, so that nothing else takes the port."""
        address = "127.0.0.1" if is_one_node else ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family, backlog=4096) as listener:
            port = listener.getsockname()[1]
            if not is_one_node:
                return Rendezvous(address, port, None, listener.detach())
        store_file = os.path.join(ray_context.temp_folder(), f"probe-store-{uuid.uuid4().hex}")
        return Rendezvous(address, port, store_file)

    def run(self, job: Job, assignment: RankAssignment, run_folder: Path, receivers: Receivers) -> Outcome:
        """Join the process group, and record the job's `train_fn`."""
        output = LaunchedRankOutput(job, run_folder, assignment.rank, receivers.files)
        _redirect_output(output.files)
        _enter_environment(job, assignment)
        _join_group(job, assignment)
        client = _client(job, assignment.rank, receivers)
        device = job.device
        if device != "cpu":
            device += f":{assignment.device_index}"
        session = Session(
            output, job.capture, job.framework, device=device, hang_timeout_s=job.hang_timeout_s, sink=client
        )
        session.start()
        if job.last_step is not None:
            session.recorder.clock.on_step_begin(functools.partial(_halt_after, job.last_step, session))

        result = None
        error: BaseException | None = None
        try:
            train_fn, args = script_module.load_call(job.pickled_call)
            result = train_fn(*args)
        except BaseException as raised:
            error = raised

        if error is not None and job.launcher.is_alive() is False:
            session.end("interrupted", error=LAUNCHER_KILLED)
        elif _is_sigterm(error):
            session.end("died", cause="terminated", error="SIGTERM", signal="SIGTERM")
        ending = session.close(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        self._outcome = Outcome(
            _pickle(result), has_raised=ending.state != "returned", was_streamed=not client.has_failed
        )
        return self._outcome


def _client(job: Job, rank: int, receivers: Receivers) -> AggregatorClient | CoordinatorClient:
    if receivers.aggregator is None:
        return CoordinatorClient(receivers.coordinator, rank, job.num_ranks)
    return AggregatorClient(receivers.aggregator, rank, job.num_ranks, job.capture.first_step)


def _join_group(job: Job, assignment: RankAssignment) -> None:
    rendezvous = assignment.rendezvous
    if assignment.rank != 0:
        rendezvous = rendezvous._replace(listener=None)
    framework.load(job.framework, "distributed").join_group(
        rank=assignment.rank,
        world_size=job.num_ranks,
        device=job.device,
        index=assignment.device_index,
        rendezvous=rendezvous,
        timeout_s=job.hang_timeout_s,
        capture=job.capture,
    )


def _is_sigterm(error: BaseException | None) -> bool:
    """Ray turns the signal into an exit, wherever the job happens to be."""
    if not isinstance(error, SystemExit):
        return False
    path = traceback.extract_tb(error.__traceback__)[-1].filename
    return path.endswith("_raylet.pyx") or path.startswith(os.path.dirname(ray.__file__))


def _halt_after(last_step: int, session: Session) -> None:
    """No line of the next step may run: it could overwrite a checkpoint."""
    if session.recorder.clock.step > last_step and session.recorder.journal.has_ended_step:
        session.end("stopped")
        threading.Event().wait()


def _pickle(result: Any) -> bytes | None:
    try:
        return script_pickling.dump_result(result)
    except Exception as error:
        logger.warning(f"the return value can't be sent back, so None stands in for it ({describe_error(error)})")
        return None


class _Log(io.FileIO):
    def write(self, content: Any, /) -> int:
        """A full disk must not make the job's `print` raise."""
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _redirect_output(files: RankFiles) -> None:
    """By descriptor, so that native code and child processes are heard too."""
    for descriptor, stream in ((1, "stdout"), (2, "stderr")):
        files.log(stream).parent.mkdir(parents=True, exist_ok=True)
        with files.log(stream).open("ab") as log:
            os.dup2(log.fileno(), descriptor)
        buffer = io.BufferedWriter(_Log(descriptor, "w", closefd=False))
        setattr(sys, stream, io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True))
    faulthandler.enable()


def _enter_environment(job: Job, assignment: RankAssignment) -> None:
    """Set the variables that torchrun would, and take on the launcher's folder and import path."""
    variables = {
        "RANK": assignment.rank,
        "ROLE_RANK": assignment.rank,
        "WORLD_SIZE": job.num_ranks,
        "ROLE_WORLD_SIZE": job.num_ranks,
        "LOCAL_RANK": assignment.local_rank,
        "LOCAL_WORLD_SIZE": len(assignment.node_devices),
        "GROUP_RANK": assignment.node_rank,
        "GROUP_WORLD_SIZE": assignment.num_nodes,
        "MASTER_ADDR": assignment.rendezvous.host,
        "MASTER_PORT": assignment.rendezvous.port,
        "TORCHELASTIC_RUN_ID": job.identity,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if job.device in VISIBLE_DEVICES:
        variables[VISIBLE_DEVICES[job.device]] = ",".join(assignment.visible_devices)
    os.environ.update({name: str(value) for name, value in variables.items()})
    if assignment.num_nodes == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    elif interface := _interface_of(ray.util.get_node_ip_address()):
        # gloo would go by the host's name, which often resolves to loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        sys.path[:] = dict.fromkeys([*job.import_path, *sys.path])
        with contextlib.suppress(OSError):
            os.chdir(job.folder)


def _interface_of(address: str) -> str | None:
    for name, owned_addresses in psutil.net_if_addrs().items():
        if any(owned.address == address for owned in owned_addresses):
            return name
    return None
