"""One rank. `train_fn` runs on the actor's main thread, where alone signal handlers can be set."""

import contextlib
import faulthandler
import os
import socket
import sys
import threading
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from probe.storage.layout import DEFAULT_WORLD, RankFiles
from probe.worker_hooks import framework
from probe.worker_hooks.communication import describe_error
from probe.worker_hooks.recorder import say
from probe.worker_hooks.session import Session

from .job import Job
from .line import Line
from .placement import RESOURCES, VISIBLE_DEVICES


@dataclass(frozen=True)
class Location:
    node: str
    address: str
    device_ids: list[str]


@dataclass(frozen=True)
class Seat:
    rank: int
    local_rank: int
    node_rank: int
    # The devices of this job's ranks on the node, in the order of their local ranks.
    neighbours: list[list[str]]
    is_one_node: bool
    master_address: str
    master_port: int


@dataclass(frozen=True)
class Outcome:
    pickled_result: bytes | None
    has_raised: bool
    was_streamed: bool


class RankActor:
    def __init__(self) -> None:
        self._listener: socket.socket | None = None

    def locate(self, device: str) -> Location:
        context = ray.get_runtime_context()
        device_ids = context.get_accelerator_ids().get(RESOURCES.get(device, ""), [])
        return Location(context.get_node_id(), ray.util.get_node_ip_address(), list(device_ids))

    def listen(self, address: str) -> int:
        """Holding the socket from now on leaves no moment in which another process could take the port."""
        self._listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=4096
        )
        return self._listener.getsockname()[1]

    def run(self, job: Job, seat: Seat, coordinator: Any) -> Outcome:
        _redirect_output(RankFiles(job.root, 0, DEFAULT_WORLD, seat.rank))
        _enter_environment(job, seat)
        framework.load(job.framework, "distributed").join_group(
            rank=seat.rank,
            world_size=job.num_ranks,
            device=job.device,
            index=seat.local_rank,
            host=seat.master_address,
            port=seat.master_port,
            listener=self._listener.detach() if self._listener else None,
            timeout_s=job.hang_timeout_s,
        )
        line = Line(coordinator, seat.rank)
        device = job.device if job.device == "cpu" else f"{job.device}:{seat.local_rank}"
        session = Session(
            job.root,
            job.capture,
            job.framework,
            job=job.identity,
            device=device,
            hang_timeout_s=job.hang_timeout_s,
            sink=line,
        )
        session.start()
        if job.last_step is not None:
            session.recorder.step_listeners.append(lambda: _halt_after(job.last_step or 0, session))
        try:
            train_fn, args = cloudpickle.loads(job.pickled_call)
            result, error = train_fn(*args), None
        except BaseException as raised:
            result, error = None, raised
        ending = session.close(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        return Outcome(_pickle(result), ending.state != "returned", not line.has_failed)


def _halt_after(last_step: int, session: Session) -> None:
    """No line of the next step may run: it could overwrite a checkpoint."""
    if session.recorder.clock.step > last_step and session.recorder.journal.has_ended_step:
        session.end("stopped")
        threading.Event().wait()


def _pickle(result: Any) -> bytes | None:
    try:
        return cloudpickle.dumps(result)
    except Exception as error:
        say(f"the return value can't be sent back, so None stands in for it ({describe_error(error)})")
        return None


def _redirect_output(files: RankFiles) -> None:
    """By descriptor, so that native code and child processes are heard too."""
    for descriptor, stream in ((1, "stdout"), (2, "stderr")):
        files.log(stream).parent.mkdir(parents=True, exist_ok=True)
        with files.log(stream).open("ab") as log:
            os.dup2(log.fileno(), descriptor)
        setattr(sys, stream, os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))
    faulthandler.enable(all_threads=False)


def _enter_environment(job: Job, seat: Seat) -> None:
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), seat.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), job.num_ranks),
        "LOCAL_RANK": seat.local_rank,
        "LOCAL_WORLD_SIZE": len(seat.neighbours),
        "GROUP_RANK": seat.node_rank,
        "MASTER_ADDR": seat.master_address,
        "MASTER_PORT": seat.master_port,
        "TORCHELASTIC_RUN_ID": job.identity,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    if job.device in VISIBLE_DEVICES:
        variables[VISIBLE_DEVICES[job.device]] = ",".join(each for ids in seat.neighbours for each in ids)
    os.environ.update({name: str(value) for name, value in variables.items()})
    if seat.is_one_node:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    sys.path[:] = dict.fromkeys([*job.import_path, *sys.path])
    with contextlib.suppress(OSError):
        os.chdir(job.folder)
