"""The rank actors of one launch: starts them, numbers them, and learns how each has ended."""

import itertools
import time
from pathlib import Path
from typing import Any

import ray

from probe.orchestrator.job import Job
from probe.orchestrator.worker import Location, Outcome, RankAssignment, Worker
from probe.storage.manifest import Ending, redact
from probe.utils.errors import ProbeError
from probe.worker_hooks.capture.communication import describe_error


class WorkerGroup:
    def __init__(self, job: Job) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self.deaths: dict[int, Ending] = {}
        # By rank.
        self.locations: list[Location] = []
        self._job = job
        self._actors: list[Any] = []
        self._running: dict[Any, int] = {}

    @property
    def running(self) -> set[int]:
        return set(self._running.values())

    @property
    def failed(self) -> set[int]:
        return {rank for rank, outcome in self.outcomes.items() if outcome.has_raised} | self.deaths.keys()

    def hire(self, options: list[dict[str, Any]]) -> None:
        self._actors = [ray.remote(Worker).options(**each).remote() for each in options]

    def number(self, home: Path) -> None:
        """By node, and within a node by device."""
        locations: list[Location] = _at_start([actor.locate.remote(self._job, home) for actor in self._actors])
        order = sorted(range(len(locations)), key=lambda index: _place_in_order(locations[index]))
        self._actors, self.locations = [self._actors[i] for i in order], [locations[i] for i in order]

    def start(self, home: Path, coordinator: Any, depot: Any) -> None:
        nodes = [list(group) for _, group in itertools.groupby(self.locations, lambda location: location.node)]
        (meeting,) = _at_start([self._actors[0].host_meeting.remote(len(nodes) == 1)])
        ranks, job = itertools.count(), ray.put(self._job)
        for node_rank, neighbours in enumerate(nodes):
            ids = [each.device_ids for each in neighbours]
            for local_rank, rank in zip(range(len(neighbours)), ranks, strict=False):
                seat = RankAssignment(rank, local_rank, node_rank, ids, len(nodes), meeting)
                self._running[self._actors[rank].run.remote(job, seat, home, coordinator, depot)] = rank

    def wait(self, timeout_s: float) -> None:
        for reference in ray.wait(list(self._running), num_returns=len(self._running), timeout=timeout_s)[0]:
            rank = self._running.pop(reference)
            try:
                self.outcomes[rank] = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                self.deaths[rank] = Ending(
                    state="raised", time_ns=time.time_ns(), error=redact(describe_error(error.cause))
                )
            except ray.exceptions.ActorUnavailableError:
                # The connection broke, and the rank may well be training on. This call waits behind `run`.
                self._running[self._actors[rank].outcome.remote()] = rank
            except ray.exceptions.RayError as error:
                is_memory = isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error)
                reason = "Ray killed it, for its host was low on memory" if is_memory else None
                self.deaths[rank] = Ending(state="died", time_ns=time.time_ns(), error=reason)

    def dismiss(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def _at_start(references: list[Any]) -> list[Any]:
    try:
        return ray.get(references)
    except ray.exceptions.RayError as error:
        is_environment = isinstance(error, ray.exceptions.RuntimeEnvSetupError)
        fix = "Check runtime_env." if is_environment else "Is rankprobe installed on every node?"
        raise ProbeError(f"the ranks could not start: {last_line(error)}. {fix}") from None


def _place_in_order(location: Location) -> tuple[list[str], str, list[str]]:
    return (
        [each.zfill(4) for each in location.address.split(".")],
        location.node,
        [each.zfill(8) for each in location.device_ids],
    )


def last_line(error: Exception) -> str:
    return (redact(str(error).strip().rpartition("\n")[2]) or type(error).__name__)[:300].rstrip(".")
