"""The worker actors of one launch: creates them, assigns their ranks, and learns how each has ended."""

import time
from pathlib import Path
from typing import Any

import ray

from probe.orchestrator.job import Job
from probe.orchestrator.worker import Location, Outcome, RankAssignment, Receivers, Worker
from probe.storage.manifest import Ending, redact
from probe.utils.errors import ProbeError
from probe.worker_hooks.capture.communication import describe_error

MAX_ERROR_LENGTH = 300


class WorkerGroup:
    """One actor per rank. Call `create`, `assign_ranks` and `start`, then `wait` in a loop, and at last `shutdown`."""

    def __init__(self, job: Job) -> None:
        # A rank that has ended is in `outcomes` if its actor could say how, and otherwise in `deaths`.
        self.outcomes: dict[int, Outcome] = {}
        self.deaths: dict[int, Ending] = {}
        # By rank.
        self.locations: list[Location] = []
        self._job = job
        self._actors: list[Any] = []
        # The rank of each call that has not returned.
        self._running: dict[Any, int] = {}

    @property
    def running(self) -> set[int]:
        return set(self._running.values())

    @property
    def ended(self) -> set[int]:
        return self.outcomes.keys() | self.deaths.keys()

    @property
    def failed(self) -> set[int]:
        """The ranks that have raised or died."""
        raised = {rank for rank, outcome in self.outcomes.items() if outcome.has_raised}
        return raised | self.deaths.keys()

    @property
    def ranks_by_node(self) -> dict[str, list[int]]:
        by_node: dict[str, list[int]] = {}
        for rank, location in enumerate(self.locations):
            by_node.setdefault(location.node, []).append(rank)
        return by_node

    def create(self, actor_options: list[dict[str, Any]]) -> None:
        """Ask Ray for the actors, without waiting for them."""
        self._actors = [ray.remote(Worker).options(**options).remote() for options in actor_options]

    def assign_ranks(self, launcher_folder: Path) -> None:
        """Order the actors by node, and within a node by device."""
        requests = [actor.locate.remote(self._job, launcher_folder) for actor in self._actors]
        locations: list[Location] = _get_at_start(requests)
        order = sorted(range(len(locations)), key=lambda index: _sort_key(locations[index]))
        self._actors = [self._actors[index] for index in order]
        self.locations = [locations[index] for index in order]

    def start(self, launcher_folder: Path, coordinator: Any, aggregators: dict[str, Any], file_receiver: Any) -> None:
        """Have rank 0 open the rendezvous, and start `train_fn` on every rank. `aggregators` are by node."""
        by_node = self.ranks_by_node
        num_nodes = len(by_node)
        (rendezvous,) = _get_at_start([self._actors[0].open_rendezvous.remote(num_nodes == 1)])

        job = ray.put(self._job)
        for node_rank, (node, ranks) in enumerate(by_node.items()):
            device_ids = [self.locations[rank].device_ids for rank in ranks]
            receivers = Receivers(coordinator, aggregators.get(node), file_receiver)
            for local_rank, rank in enumerate(ranks):
                assignment = RankAssignment(rank, local_rank, node_rank, device_ids, num_nodes, rendezvous)
                call = self._actors[rank].run.remote(job, assignment, launcher_folder, receivers)
                self._running[call] = rank

    def wait(self, timeout_s: float) -> None:
        """Wait for all ranks to end, at most this long, and take note of those that have."""
        finished, _ = ray.wait(list(self._running), num_returns=len(self._running), timeout=timeout_s)
        for call in finished:
            rank = self._running.pop(call)
            try:
                self.outcomes[rank] = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                description = redact(describe_error(error.cause))
                self.deaths[rank] = Ending(state="raised", time_ns=time.time_ns(), error=description)
            except ray.exceptions.ActorUnavailableError:
                # The connection broke, and the rank may well be training on. This call waits behind `run`.
                self._running[self._actors[rank].outcome.remote()] = rank
            except ray.exceptions.RayError as error:
                self.deaths[rank] = Ending(state="died", time_ns=time.time_ns(), error=_cause_of_death(error))

    def shutdown(self) -> None:
        """Kill the actors, whatever they are doing."""
        for actor in self._actors:
            ray.kill(actor)


def _get_at_start(requests: list[Any]) -> list[Any]:
    try:
        return ray.get(requests)
    except ray.exceptions.RayError as error:
        fix = "Is rankprobe installed on every node?"
        if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
            fix = "Check runtime_env."
        raise ProbeError(f"the ranks could not start: {last_line(error)}. {fix}") from None


def _cause_of_death(error: Exception) -> str | None:
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return "Ray killed it, for its host was low on memory"
    return None


def _sort_key(location: Location) -> tuple[list[str], str, list[str]]:
    """Padding sorts numbers by value, and also works for IPv6 addresses and for devices named by UUID."""
    address = [part.zfill(4) for part in location.address.split(".")]
    device_ids = [device_id.zfill(8) for device_id in location.device_ids]
    return address, location.node, device_ids


def last_line(error: Exception) -> str:
    """The cause in one of Ray's long errors, without secrets or a full stop."""
    line = str(error).strip().rpartition("\n")[2]
    line = redact(line) or type(error).__name__
    return line[:MAX_ERROR_LENGTH].rstrip(".")
