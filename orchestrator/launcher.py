"""The control loop of a launch: start the actors, watch them, stop them, and leave a whole run on disk."""

import dataclasses
import shutil
import time
from collections import defaultdict
from typing import Any

import ray
from ray import cloudpickle

from probe.analysis.diagnosis import Verdict
from probe.analysis.finding import Finding
from probe.analysis.state import cohorts
from probe.checks import stored_results
from probe.live.notifier import Notifier
from probe.live.status import Status
from probe.live.watchdog import Reason, Watchdog
from probe.orchestrator import placement, rank_output
from probe.orchestrator.aggregator_group import AggregatorGroup
from probe.orchestrator.console import Console
from probe.orchestrator.coordinator import Coordinator
from probe.orchestrator.file_receiver import FileReceiver
from probe.orchestrator.job import NO_CHECKS, Job, PickledChecks
from probe.orchestrator.worker_group import WorkerGroup, last_line
from probe.storage import layout, manifest
from probe.storage.manifest import Ending, State
from probe.storage.remote.stores import Folder
from probe.utils import formatting
from probe.utils.errors import ProbeError
from probe.utils.logs import get_logger
from probe.worker_hooks import framework
from probe.worker_hooks.capture.communication import describe_error

logger = get_logger(__name__)

POLL_INTERVAL_S = 0.2
# A rank that is asked to stop finishes its files first. One that holds the interpreter's lock can't.
STOP_TIMEOUT_S = 5.0
# Past this, the run is judged from its files.
LAST_STATUS_TIMEOUT_S = 20.0
FINALIZE_TIMEOUT_S = 600.0
MAX_PROBLEMS_SHOWN = 3


@dataclasses.dataclass
class Launched:
    """How a launch has ended. `results` are the return values of `train_fn`, by rank."""

    results: list[Any]
    has_failed: bool
    # None if the coordinator did not see everything, so that the files must be read.
    verdict: Verdict | None


class Launcher:
    """Runs one job on the connected Ray cluster, from the user's process."""

    def __init__(self, job: Job, notifier: Notifier | None, checks: PickledChecks = NO_CHECKS) -> None:
        job = dataclasses.replace(job, device=placement.choose_device(job))
        framework.check_device(job.framework, job.device)
        self._job = job
        self._notifier = notifier
        self._checks = checks
        self._launcher_folder = rank_output.launcher_folder(job)
        self._console = Console(self._launcher_folder, job.num_ranks)
        self._worker_group = WorkerGroup(job)
        self._coordinator: Any = None
        self._has_coordinator = True
        self._aggregators: AggregatorGroup | None = None
        self._file_receiver: Any = None
        self._status: Status | None = None
        self._status_request: Any = None
        self._are_files_stored = True

    def run(self) -> Launched:
        """Returns once no rank runs any more, and their files are complete."""
        with self._console.clearing_for_logs(), placement.reserved(self._job) as actor_options:
            self._create_run()
            reason: Reason | None = Reason.INTERRUPTED
            try:
                self._start(actor_options)
                reason = self._watch()
            finally:
                self._finish(reason)
        results = [self._result(rank) for rank in range(self._job.num_ranks)]
        has_failed = reason in (Reason.FAILED, Reason.HUNG)
        return Launched(results, has_failed, self._final_verdict())

    def _create_run(self) -> None:
        job = self._job
        try:
            if not manifest.create_run(job.store, job.identity):
                raise ProbeError(f"{job.store} already holds a run. Choose another output folder, or remove this one.")
            manifest.create_run(Folder(self._launcher_folder), job.identity)
            if self._checks.names:
                folder = stored_results.folder_of(0, layout.DEFAULT_WORLD)
                stored_results.announce(job.store, folder, self._checks.names)
        except OSError as error:
            raise manifest.unwritable(job.store, error) from None

    def _start(self, actor_options: list[dict[str, Any]]) -> None:
        group = self._worker_group
        self._console.progress(f"starting {self._job.num_ranks} ranks")
        group.create(actor_options)
        # On this node, so that losing a rank's host never takes these actors along.
        on_this_node = placement.on_node(_this_node())
        coordinator_class = ray.remote(Coordinator).options(enable_task_events=False, **on_this_node)
        with_curves = self._notifier is not None and self._job.capture.has_curves
        self._coordinator = coordinator_class.remote(
            self._checks.pickled, tuple(self._job.import_path), with_curves, cohorts.MIN_RANKS
        )
        group.assign_ranks(self._launcher_folder)
        aggregators = self._start_aggregators() if self._may_reduce_steps() else {}
        if not all(location.sees_launcher_folder for location in group.locations):
            receiver_class = ray.remote(FileReceiver).options(max_restarts=-1, **on_this_node)
            self._file_receiver = receiver_class.remote(self._launcher_folder)
        group.start(self._launcher_folder, self._coordinator, aggregators, self._file_receiver)

    def _may_reduce_steps(self) -> bool:
        """The user's checks, and those of `monitors`, look at every rank's every step."""
        return self._job.num_ranks >= cohorts.MIN_RANKS and not (self._checks.names or self._job.capture.monitors)

    def _start_aggregators(self) -> dict[str, Any]:
        """Returns them by node."""
        by_node = self._worker_group.ranks_by_node
        hosts = [(placement.on_node(node) | dict(self._job.actor_options), ranks) for node, ranks in by_node.items()]
        self._aggregators = AggregatorGroup(self._coordinator, hosts, placement.on_node(_this_node()))
        return dict(zip(by_node, self._aggregators.handles, strict=True))

    def _watch(self) -> Reason | None:
        """Returns why the job must end, or None if all ranks have returned."""
        group = self._worker_group
        watchdog = Watchdog(self._job.num_ranks, stops_on_error=self._job.stops_on_error)
        while True:
            self._poll()
            if not group.running:
                return Reason.FAILED if group.failed else None
            if self._is_zoom_over():
                return Reason.ZOOMED
            if reason := watchdog.turn(time.monotonic(), self._status, group.ended, group.failed):
                return reason

    def _is_zoom_over(self) -> bool:
        if self._job.last_step is None or self._status is None:
            return False
        return len(self._status.finished_ranks) == self._job.num_ranks

    def _poll(self) -> None:
        self._worker_group.wait(POLL_INTERVAL_S)
        self._console.show_output()
        is_new = self._refresh_status(wait_s=0.02)
        if self._status is None:
            return
        if is_new:
            self._notify(self._status.findings)
        self._console.progress(_describe_progress(self._status))

    def _notify(self, findings: list[Finding]) -> None:
        # Until the other ranks have shown what they do about a failure, a victim may look like the culprit.
        if self._notifier is not None and not self._worker_group.failed:
            self._notifier.notify([finding for finding in findings if finding.kind != "crash"])

    def _refresh_status(self, wait_s: float) -> bool:
        """Returns whether a new status has come."""
        if not self._has_coordinator:
            return False
        if self._status_request is None:
            self._status_request = self._coordinator.status.remote()
        ready, _ = ray.wait([self._status_request], timeout=wait_s)
        if not ready:
            return False
        try:
            self._status = ray.get(self._status_request)
        except ray.exceptions.RayError as error:
            self._status = None
            self._has_coordinator = False
            logger.warning("the coordinator is lost (%s). The ranks go on, and are judged at the end", last_line(error))
            return False
        self._status_request = None
        if self._notifier is not None:
            self._notifier.update(self._status)
        return True

    def _finish(self, reason: Reason | None) -> None:
        state: State = "interrupted" if reason is Reason.INTERRUPTED else "stopped"
        try:
            if self._worker_group.running and self._has_coordinator:
                self._stop_ranks(state)
            elif self._coordinator is not None and reason is not Reason.INTERRUPTED:
                self._fetch_last_status()
        finally:
            self._shutdown(state)

    def _stop_ranks(self, state: State) -> None:
        self._console.progress("stopping the ranks")
        self._coordinator.stop_ranks.remote(state)
        deadline_s = time.monotonic() + STOP_TIMEOUT_S
        while time.monotonic() < deadline_s and self._has_coordinator:
            self._refresh_status(wait_s=POLL_INTERVAL_S)
            if self._status and self._worker_group.running <= set(self._status.finished_ranks):
                return
            time.sleep(0.05)

    def _fetch_last_status(self) -> None:
        # A request that is under way may have been answered before the last rows came.
        self._status_request = None
        self._has_coordinator = self._was_all_streamed() and self._refresh_status(LAST_STATUS_TIMEOUT_S)

    def _was_all_streamed(self) -> bool:
        return all(outcome.was_streamed for outcome in self._worker_group.outcomes.values())

    def _shutdown(self, state: State) -> None:
        self._worker_group.shutdown()
        if self._aggregators is not None:
            self._aggregators.shutdown()
        if self._coordinator is not None:
            ray.kill(self._coordinator)
        try:
            self._finalize_files(state)
        finally:
            if self._file_receiver is not None:
                ray.kill(self._file_receiver)
            self._console.show_output(to_the_end=True)
            self._console.clear()
            self._move_logs_to_store()

    def _finalize_files(self, state: State) -> None:
        """Each host compacts and uploads what its ranks have left."""
        job = self._job
        endings_by_node = self._ranks_to_finalize(state)
        local_endings = endings_by_node.pop(_this_node(), {})
        arguments = (job, self._launcher_folder, self._file_receiver)

        task = ray.remote(rank_output.finalize_host)
        requests = {}
        for node, endings in endings_by_node.items():
            task_on_node = task.options(max_retries=0, **placement.on_node(node), **job.actor_options)
            requests[node] = task_on_node.remote(*arguments, endings)
        problems = rank_output.finalize_host(*arguments, local_endings)

        deadline_s = time.monotonic() + FINALIZE_TIMEOUT_S
        for node, request in requests.items():
            try:
                problems |= ray.get(request, timeout=max(0, deadline_s - time.monotonic()))
            except ray.exceptions.RayError:
                problems |= self._mark_host_lost(list(endings_by_node[node]))
        self._are_files_stored = not problems
        for rank, problem in list(problems.items())[:MAX_PROBLEMS_SHOWN]:
            logger.warning("some of rank %d's files %s", rank, problem)

    def _ranks_to_finalize(self, state: State) -> dict[str, dict[int, Ending]]:
        """By node, the ranks that may have left files behind, and how each has ended."""
        group = self._worker_group
        by_node: dict[str, dict[int, Ending]] = defaultdict(dict)
        for rank in range(self._job.num_ranks):
            node = _this_node()
            writes_in_place = False
            if group.locations:
                node = group.locations[rank].node
                writes_in_place = group.locations[rank].sees_launcher_folder and isinstance(self._job.store, Folder)
            if rank not in group.outcomes or not writes_in_place:
                by_node[node][rank] = group.deaths.get(rank) or Ending(state=state, time_ns=time.time_ns())
        return by_node

    def _mark_host_lost(self, ranks: list[int]) -> dict[int, str]:
        """Returns what went wrong, by rank."""
        location = self._worker_group.locations[ranks[0]]
        ending = Ending(state="died", cause="host lost", error=f"host {location.host} at {location.address} was lost")
        problems = {}
        for rank in ranks:
            try:
                rank_output.mark_lost(self._job, rank, ending)
            except (OSError, ProbeError) as error:
                problems[rank] = f"are out of reach: {error}"
        return problems

    def _move_logs_to_store(self) -> None:
        if isinstance(self._job.store, Folder) or not self._are_files_stored:
            return
        try:
            rank_output.upload_logs(self._job, self._launcher_folder)
        except OSError as error:
            logger.warning("the ranks' logs stay in %s: %s", self._launcher_folder, error)
        else:
            shutil.rmtree(self._launcher_folder, ignore_errors=True)

    def _final_verdict(self) -> Verdict | None:
        """The coordinator's, if it has seen every row of every rank."""
        if not self._has_coordinator or self._status is None or not self._status.is_final:
            return None
        if len(self._worker_group.outcomes) < self._job.num_ranks or not self._was_all_streamed():
            return None
        return self._status.verdict

    def _result(self, rank: int) -> Any:
        outcome = self._worker_group.outcomes.get(rank)
        if outcome is None or not outcome.pickled_result:
            return None
        try:
            return cloudpickle.loads(outcome.pickled_result)
        except Exception as error:
            logger.warning("rank %d's return value can't be loaded here (%s)", rank, describe_error(error))
            return None


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def _describe_progress(status: Status) -> str:
    num_errors = sum(finding.severity == "error" for finding in status.findings)
    verdict = formatting.count(num_errors, "error") if num_errors else "no error"
    return f"step {status.lowest_step}, {status.num_records:,} records, {verdict}"
