"""The actor that takes in the ranks' tables while they train, and runs the checks on them."""

import dataclasses
import functools
import pickle
import sys
import time
from typing import Any

from probe.analysis.aggregation.scheduler import Scheduler
from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import is_fault
from probe.analysis.state.rank import NUM_STEPS_KEPT
from probe.checks import registry, user_checks
from probe.live.curves import Curves
from probe.live.status import Status, status_of
from probe.orchestrator.aggregator import ReportReply
from probe.orchestrator.aggregators import Aggregators
from probe.storage.manifest import RankManifest, State
from probe.worker_hooks.output.flusher import CoordinatorReply

# While all steps are reduced, verdicts take at most this share of the time. Each one looks at every rank.
MAX_SHARE_FOR_VERDICTS = 0.02


class Coordinator:
    """One for each launch. Ranks call `take`, or their aggregators `take_report`, and the launcher polls `status`."""

    def __init__(
        self,
        pickled_checks: bytes | None = None,
        import_path: tuple[str, ...] = (),
        with_curves: bool = False,
        min_ranks_for_cohorts: int | None = None,
    ) -> None:
        collect_garbage_rarely()
        if pickled_checks is not None:
            sys.path[:0] = [path for path in import_path if path not in sys.path]
        checks = user_checks.unpickled(pickled_checks)
        self._has_all_checks = checks is not None
        self._diagnosis = registry.new_diagnosis(checks or (), min_ranks_for_cohorts)
        self._curves = Curves() if with_curves else None
        if self._curves:
            self._diagnosis.add_built_in([self._curves])
        self._reply = CoordinatorReply(judged_step=0)
        self._aggregation: tuple[Scheduler, Aggregators] | None = None
        # The last status, the scheduler's `num_feeds` then, and until when it may be given again.
        self._last: tuple[Status, int, float] | None = None

    def use_aggregators(self, hosts: list[tuple[Any, list[int]]], waker: Any) -> None:
        """Each with its ranks."""
        aggregators = Aggregators(hosts, waker)
        self._aggregation = (Scheduler(self._diagnosis, aggregators.ranks), aggregators)

    def take(self, rank: int, pickled_update: bytes, manifest: RankManifest | None) -> CoordinatorReply:
        """A rank sends its manifest with its first batch, and again with its last."""
        if manifest is not None:
            self._diagnosis.describe(rank, manifest)
        self._diagnosis.add(rank, pickle.loads(pickled_update))
        if manifest is not None and manifest.ending.state != "running":
            self._diagnosis.exhaust(rank)
        return self._reply

    def take_report(self, pickled_report: bytes) -> bytes:
        """Returns a pickled `ReportReply`."""
        first_pending_step = 0
        if self._aggregation is not None:
            scheduler, aggregators = self._aggregation
            lowest_step = scheduler.lowest_step
            scheduler.add(pickle.loads(pickled_report))
            # Whatever else waits is fetched at the next `status`, from all hosts at once.
            if scheduler.lowest_step > lowest_step:
                scheduler.advance(aggregators)
            first_pending_step = scheduler.first_pending_step
        first_kept_step = min(first_pending_step, self._diagnosis.judged_step - NUM_STEPS_KEPT - 1)
        return _pickled_reply(self._reply, first_pending_step, first_kept_step)

    def stop_ranks(self, state: State) -> None:
        self._reply = self._reply._replace(stop_as=state)

    def status(self) -> Status:
        if self._aggregation is None:
            return self._new_status()
        scheduler, aggregators = self._aggregation
        scheduler.advance(aggregators)
        if scheduler.is_overdue:
            scheduler.flush(aggregators)
        started_s = time.monotonic()
        if self._last is not None:
            status, num_feeds, good_until_s = self._last
            if num_feeds == scheduler.num_feeds and started_s < good_until_s:
                return dataclasses.replace(status, points=[])
        status = self._new_status()
        status.is_final &= not aggregators.has_lost_rows
        self._last = (status, scheduler.num_feeds, started_s + (time.monotonic() - started_s) / MAX_SHARE_FOR_VERDICTS)
        return status

    def _new_status(self) -> Status:
        status = status_of(self._diagnosis, self._curves)
        status.is_final &= self._has_all_checks
        self._reply = self._reply._replace(
            has_error=any(map(is_fault, status.findings)),
            steps_of_findings=status.steps_of_findings,
            judged_step=status.judged_step,
        )
        return status


@functools.lru_cache(1)
def _pickled_reply(orders: CoordinatorReply, first_pending_step: int, first_kept_step: int) -> bytes:
    """Thousands of hosts get the same."""
    return pickle.dumps(ReportReply(pickle.dumps(orders), first_pending_step, first_kept_step))
