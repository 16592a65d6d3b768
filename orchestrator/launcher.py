"""The control loop of a launch: start the actors, watch them, stop them, and leave a whole run on disk."""

import contextlib
import dataclasses
import itertools
import time
from typing import Any

import ray
from ray import cloudpickle

from probe.analysis.finding import Finding
from probe.storage import manifest, recovery
from probe.storage.errors import ProbeError
from probe.storage.layout import DEFAULT_WORLD, RankFiles
from probe.storage.manifest import Ending, RankManifest, State
from probe.worker_hooks.communication import describe_error

from . import placement
from .announcer import Announcer
from .console import Console
from .coordinator import Coordinator, Status
from .job import Job
from .rank_actor import Location, Outcome, RankActor, Seat
from .watchdog import Reason, Watchdog

TURN_S = 0.2
# A rank that is asked to stop finishes its files first. One that holds the interpreter's lock can't.
STOP_PATIENCE_S = 5.0


@dataclasses.dataclass
class Launched:
    results: list[Any]
    has_failed: bool
    # None if the coordinator did not see everything, so that the files must be read.
    findings: list[Finding] | None


class Launcher:
    def __init__(self, job: Job, announcer: Announcer | None) -> None:
        self._job, self._announcer = job, announcer
        self._console = Console(job.root, job.num_ranks)
        self._coordinator: Any = None
        self._actors: list[Any] = []
        self._running: dict[Any, int] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._deaths: dict[int, Ending] = {}
        self._status: Status | None = None
        self._status_request: Any = None
        self._has_coordinator = True

    def run(self) -> Launched:
        job = self._job = dataclasses.replace(
            self._job, device=placement.choose_device(self._job.device, self._job.framework)
        )
        with placement.reserved(job.num_ranks, job.device) as options:
            if not manifest.create_run(job.root):
                raise ProbeError(f"{job.root} already holds a run. Choose another output folder, or remove this one.")
            reason: Reason | None = Reason.INTERRUPTED
            try:
                self._start(options)
                reason = self._watch()
            finally:
                self._finish(reason)
        has_failed = reason in (Reason.FAILED, Reason.HUNG)
        is_whole = len(self._outcomes) == job.num_ranks and all(each.was_streamed for each in self._outcomes.values())
        findings = self._status.findings if is_whole and self._has_coordinator and self._status else None
        return Launched([self._result(rank) for rank in range(job.num_ranks)], has_failed, findings)

    def _start(self, options: list[dict[str, Any]]) -> None:
        job = self._job
        self._console.progress(f"starting {job.num_ranks} ranks")
        self._actors = [ray.remote(RankActor).options(**each).remote() for each in options]
        self._coordinator = ray.remote(Coordinator).options(num_cpus=0).remote()
        try:
            locations: list[Location] = ray.get([actor.locate.remote(job.device) for actor in self._actors])
            order = sorted(range(job.num_ranks), key=lambda index: _place_in_order(locations[index]))
            self._actors, locations = [self._actors[i] for i in order], [locations[i] for i in order]
            nodes = [list(group) for _, group in itertools.groupby(locations, lambda location: location.node)]
            address = "127.0.0.1" if len(nodes) == 1 else locations[0].address
            port = ray.get(self._actors[0].listen.remote(address))
        except ray.exceptions.RayError as error:
            raise ProbeError(
                f"the ranks could not start: {_last_line(error)}. Is rankprobe installed on every node?"
            ) from None
        ranks = itertools.count()
        for node_rank, neighbours in enumerate(nodes):
            for local_rank, rank in zip(range(len(neighbours)), ranks, strict=False):
                ids = [each.device_ids for each in neighbours]
                seat = Seat(rank, local_rank, node_rank, ids, len(nodes) == 1, address, port)
                self._running[self._actors[rank].run.remote(job, seat, self._coordinator)] = rank

    def _watch(self) -> Reason | None:
        job = self._job
        watchdog = Watchdog(job.num_ranks, stops_on_error=job.stops_on_error)
        while True:
            self._turn()
            failed = {rank for rank, outcome in self._outcomes.items() if outcome.has_raised} | self._deaths.keys()
            if not self._running:
                return Reason.FAILED if failed else None
            if job.last_step is not None and self._status and len(self._status.finished_ranks) == job.num_ranks:
                return Reason.ZOOMED
            ended = self._outcomes.keys() | self._deaths.keys()
            if reason := watchdog.turn(time.monotonic(), self._status, ended, failed):
                return reason

    def _turn(self) -> None:
        for reference in ray.wait(list(self._running), num_returns=len(self._running), timeout=TURN_S)[0]:
            rank = self._running.pop(reference)
            try:
                self._outcomes[rank] = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                self._deaths[rank] = Ending(state="raised", time_ns=time.time_ns(), error=describe_error(error.cause))
            except ray.exceptions.RayError:
                self._deaths[rank] = Ending(state="died", time_ns=time.time_ns())
        self._console.show_output()
        if self._ask_for_status(wait_s=0.02) and self._status and self._announcer:
            # Until the other ranks have shown what they do about a failure, a victim may look like the culprit.
            is_settled = not self._deaths and not any(each.has_raised for each in self._outcomes.values())
            findings = [each for each in self._status.findings if is_settled and each.kind != "crash"]
            self._announcer.announce(findings, self._console.say)
        if status := self._status:
            found = sum(finding.severity == "error" for finding in status.findings)
            verdict = f"{found} error{'s' * (found > 1)}" if found else "no error"
            self._console.progress(f"step {status.lowest_step}, {status.num_records:,} records, {verdict}")

    def _ask_for_status(self, wait_s: float | None) -> bool:
        """Whether a new status has come."""
        if not self._has_coordinator:
            return False
        self._status_request = self._status_request or self._coordinator.status.remote()
        if not ray.wait([self._status_request], timeout=wait_s)[0]:
            return False
        try:
            self._status, self._status_request = ray.get(self._status_request), None
        except ray.exceptions.RayError as error:
            self._status, self._has_coordinator = None, False
            self._console.say(
                f"the coordinator is lost ({_last_line(error)}). The ranks go on, and are judged at the end"
            )
        return self._has_coordinator

    def _finish(self, reason: Reason | None) -> None:
        state: State = "interrupted" if reason is Reason.INTERRUPTED else "stopped"
        try:
            if self._running and self._has_coordinator:
                self._stop_ranks(state)
            elif self._coordinator is not None and reason is not Reason.INTERRUPTED:
                self._status_request = None
                self._ask_for_status(wait_s=None)
        finally:
            for actor in filter(None, (*self._actors, self._coordinator)):
                ray.kill(actor)
            self._console.show_output(to_the_end=True)
            self._console.clear()
            for rank in range(self._job.num_ranks):
                if rank not in self._outcomes:
                    self._recover(rank, self._deaths.get(rank) or Ending(state=state, time_ns=time.time_ns()))

    def _stop_ranks(self, state: State) -> None:
        self._console.progress("stopping the ranks")
        self._coordinator.stop_ranks.remote(state)
        deadline_s = time.monotonic() + STOP_PATIENCE_S
        while time.monotonic() < deadline_s and self._has_coordinator:
            self._ask_for_status(wait_s=TURN_S)
            if self._status and set(self._running.values()) <= set(self._status.finished_ranks):
                return
            time.sleep(0.05)

    def _recover(self, rank: int, ending: Ending) -> None:
        job = self._job
        files = RankFiles(job.root, 0, DEFAULT_WORLD, rank)
        if ending.state == "died":
            ending.error = recovery.last_words(files)
        try:
            blank = RankManifest(world_size=job.num_ranks, config=job.capture.model_dump(mode="json"))
            recovery.close_for(files, ending, blank)
        except (OSError, ProbeError) as error:
            self._console.say(f"rank {rank}'s journal stays as it is: {error}")

    def _result(self, rank: int) -> Any:
        outcome = self._outcomes.get(rank)
        if outcome and outcome.pickled_result:
            try:
                return cloudpickle.loads(outcome.pickled_result)
            except Exception as error:
                self._console.say(f"rank {rank}'s return value can't be loaded here ({describe_error(error)})")
        return None


def _place_in_order(location: Location) -> tuple[str, str, list[str]]:
    return location.address, location.node, [each.zfill(8) for each in location.device_ids]


def _last_line(error: Exception) -> str:
    with contextlib.suppress(IndexError):
        return str(error).strip().splitlines()[-1][:300]
    return type(error).__name__
