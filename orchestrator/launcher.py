"""The control loop of a launch: start the actors, watch them, stop them, and leave a whole run on disk."""

import dataclasses
import shutil
import time
from collections import defaultdict
from typing import Any

import ray
from ray import cloudpickle

from probe.analysis.finding import Finding
from probe.orchestrator import placement, rank_output
from probe.orchestrator.console import Console
from probe.orchestrator.coordinator import Coordinator, Status
from probe.orchestrator.file_receiver import FileReceiver
from probe.orchestrator.job import Job
from probe.orchestrator.notifier import Notifier
from probe.orchestrator.watchdog import Reason, Watchdog
from probe.orchestrator.worker_group import WorkerGroup, last_line
from probe.storage import manifest
from probe.storage.manifest import Ending, State
from probe.storage.remote.stores import Folder
from probe.utils.errors import ProbeError
from probe.worker_hooks import framework
from probe.worker_hooks.capture.communication import describe_error

TURN_S = 0.2
# A rank that is asked to stop finishes its files first. One that holds the interpreter's lock can't.
STOP_PATIENCE_S = 5.0
# Past this, the run is judged from its files.
LAST_STATUS_S = 20.0
WRAP_UP_PATIENCE_S = 600.0


@dataclasses.dataclass
class Launched:
    results: list[Any]
    has_failed: bool
    # None if the coordinator did not see everything, so that the files must be read.
    findings: list[Finding] | None


class Launcher:
    def __init__(self, job: Job, announcer: Notifier | None) -> None:
        self._job = job = dataclasses.replace(job, device=placement.choose_device(job.device, job.framework))
        framework.check_device(job.framework, job.device)
        self._announcer, self._home = announcer, rank_output.home_folder(job)
        self._console = Console(self._home, job.num_ranks)
        self._crew = WorkerGroup(job)
        self._coordinator: Any = None
        self._depot: Any = None
        self._status: Status | None = None
        self._status_request: Any = None
        self._has_coordinator = self._is_stored = True

    def run(self) -> Launched:
        job, crew = self._job, self._crew
        with placement.reserved(job) as options:
            self._create_run()
            reason: Reason | None = Reason.INTERRUPTED
            try:
                self._start(options)
                reason = self._watch()
            finally:
                self._finish(reason)
        has_failed = reason in (Reason.FAILED, Reason.HUNG)
        is_whole = len(crew.outcomes) == job.num_ranks and all(each.was_streamed for each in crew.outcomes.values())
        findings = self._status.findings if is_whole and self._has_coordinator and self._status else None
        return Launched([self._result(rank) for rank in range(job.num_ranks)], has_failed, findings)

    def _create_run(self) -> None:
        job = self._job
        try:
            if not manifest.create_run(job.store, job.identity):
                raise ProbeError(f"{job.store} already holds a run. Choose another output folder, or remove this one.")
            manifest.create_run(Folder(self._home), job.identity)
        except OSError as error:
            raise manifest.unwritable(job.store, error) from None

    def _start(self, options: list[dict[str, Any]]) -> None:
        self._console.progress(f"starting {self._job.num_ranks} ranks")
        self._crew.hire(options)
        # Here, so that losing a rank's host never takes them along.
        here = placement.on_node(ray.get_runtime_context().get_node_id())
        self._coordinator = ray.remote(Coordinator).options(**here).remote()
        self._crew.number(self._home)
        if not all(location.sees_home for location in self._crew.locations):
            self._depot = ray.remote(FileReceiver).options(max_restarts=-1, **here).remote(self._home)
        self._crew.start(self._home, self._coordinator, self._depot)

    def _watch(self) -> Reason | None:
        job, crew = self._job, self._crew
        watchdog = Watchdog(job.num_ranks, stops_on_error=job.stops_on_error)
        while True:
            self._turn()
            if not crew.running:
                return Reason.FAILED if crew.failed else None
            if job.last_step is not None and self._status and len(self._status.finished_ranks) == job.num_ranks:
                return Reason.ZOOMED
            ended = crew.outcomes.keys() | crew.deaths.keys()
            if reason := watchdog.turn(time.monotonic(), self._status, ended, crew.failed):
                return reason

    def _turn(self) -> None:
        self._crew.wait(TURN_S)
        self._console.show_output()
        if self._ask_for_status(wait_s=0.02) and self._status and self._announcer:
            # Until the other ranks have shown what they do about a failure, a victim may look like the culprit.
            findings = [each for each in self._status.findings if not self._crew.failed and each.kind != "crash"]
            self._announcer.announce(findings, self._console.say)
        if status := self._status:
            found = sum(finding.severity == "error" for finding in status.findings)
            verdict = f"{found} error{'s' * (found > 1)}" if found else "no error"
            self._console.progress(f"step {status.lowest_step}, {status.num_records:,} records, {verdict}")

    def _ask_for_status(self, wait_s: float) -> bool:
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
                f"the coordinator is lost ({last_line(error)}). The ranks go on, and are judged at the end"
            )
        return self._has_coordinator

    def _finish(self, reason: Reason | None) -> None:
        state: State = "interrupted" if reason is Reason.INTERRUPTED else "stopped"
        try:
            if self._crew.running and self._has_coordinator:
                self._stop_ranks(state)
            elif self._coordinator is not None and reason is not Reason.INTERRUPTED:
                self._status_request = None
                is_worth_it = all(each.was_streamed for each in self._crew.outcomes.values())
                self._has_coordinator = is_worth_it and self._ask_for_status(LAST_STATUS_S)
        finally:
            self._crew.dismiss()
            if self._coordinator is not None:
                ray.kill(self._coordinator)
            try:
                self._wrap_up(state)
            finally:
                if self._depot is not None:
                    ray.kill(self._depot)
                self._console.show_output(to_the_end=True)
                self._console.clear()
                self._clear_home()

    def _stop_ranks(self, state: State) -> None:
        self._console.progress("stopping the ranks")
        self._coordinator.stop_ranks.remote(state)
        deadline_s = time.monotonic() + STOP_PATIENCE_S
        while time.monotonic() < deadline_s and self._has_coordinator:
            self._ask_for_status(wait_s=TURN_S)
            if self._status and self._crew.running <= set(self._status.finished_ranks):
                return
            time.sleep(0.05)

    def _wrap_up(self, state: State) -> None:
        """Each host seals and ships what its ranks have left."""
        job, crew, here = self._job, self._crew, ray.get_runtime_context().get_node_id()
        by_node: dict[str, dict[int, Ending]] = defaultdict(dict)
        for rank in range(job.num_ranks):
            location = crew.locations[rank] if crew.locations else None
            if rank not in crew.outcomes or not (location and location.sees_home and isinstance(job.store, Folder)):
                ending = crew.deaths.get(rank) or Ending(state=state, time_ns=time.time_ns())
                by_node[location.node if location else here][rank] = ending
        task, arguments = ray.remote(rank_output.wrap_up_host), (job, self._home, self._depot)
        elsewhere = {
            node: task.options(max_retries=0, **placement.on_node(node), **job.actor_options).remote(
                *arguments, endings
            )
            for node, endings in by_node.items()
            if node != here
        }
        problems = rank_output.wrap_up_host(*arguments, by_node.get(here, {}))
        deadline_s = time.monotonic() + WRAP_UP_PATIENCE_S
        for node, reference in elsewhere.items():
            try:
                problems |= ray.get(reference, timeout=max(0, deadline_s - time.monotonic()))
            except ray.exceptions.RayError:
                problems |= self._give_up_on(by_node[node])
        self._is_stored = not problems
        for rank, problem in list(problems.items())[:3]:
            self._console.say(f"some of rank {rank}'s files {problem}")

    def _give_up_on(self, endings: dict[int, Ending]) -> dict[int, str]:
        location = self._crew.locations[min(endings)]
        lost = Ending(state="died", cause="host lost", error=f"host {location.host} at {location.address} was lost")
        problems = {}
        for rank in endings:
            try:
                rank_output.give_up_on(self._job, rank, lost)
            except (OSError, ProbeError) as error:
                problems[rank] = f"are out of reach: {error}"
        return problems

    def _clear_home(self) -> None:
        if not isinstance(self._job.store, Folder) and self._is_stored:
            try:
                rank_output.upload_logs(self._job, self._home)
            except OSError as error:
                self._console.say(f"the ranks' logs stay in {self._home}: {error}")
            else:
                shutil.rmtree(self._home, ignore_errors=True)

    def _result(self, rank: int) -> Any:
        outcome = self._crew.outcomes.get(rank)
        if outcome and outcome.pickled_result:
            try:
                return cloudpickle.loads(outcome.pickled_result)
            except Exception as error:
                self._console.say(f"rank {rank}'s return value can't be loaded here ({describe_error(error)})")
        return None
