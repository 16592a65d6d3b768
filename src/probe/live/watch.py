"""Judges one world of a job under `attach` from its files, tells of the findings, and writes the ranks' orders."""

import contextlib
import time
from collections.abc import Callable, Hashable

from probe.analysis.finding import Finding, is_fault, is_news, take_new
from probe.checks import restarts, stored_results, user_checks
from probe.live.assignment import Assignment
from probe.live.outlets import Outlets
from probe.live.status import Status
from probe.live.watchdog import Reason, Watchdog
from probe.live.world_follower import WorldFollower
from probe.storage import orders
from probe.storage.reader.stored_run import StoredRun
from probe.utils.errors import ProbeError

# During a long look, as when a new watcher reads a long run.
PUBLISH_EVERY_S = 2.0

# Takes a finding, and all that have been told by then.
Tell = Callable[[Finding, set[Hashable]], None]


class Watch:
    """It runs in the watcher. For a job that is over before that would start, rank 0 runs it at the end."""

    def __init__(self, assignment: Assignment, tell: Tell, *, gives_orders: bool) -> None:
        self.status: Status | None = None
        self.can_read = True
        self._assignment = assignment
        self._tell = tell
        self._gives_orders = gives_orders
        options = assignment.options
        checks = user_checks.unpickled(assignment.pickled_checks)
        self._runs_checks = bool(checks)
        self._follower = WorldFollower(assignment.world, checks=checks or (), with_curves=options.has_curves)
        self._outlets = Outlets(options, str(assignment.store), assignment.world)
        self._watchdog: Watchdog | None = None
        self._orders = orders.read(assignment.store, assignment.attempt, assignment.world) or orders.Orders()
        self._published_at_s = time.monotonic()
        self._written_at_s = -orders.HEARTBEAT_S

    @property
    def is_over(self) -> bool:
        return self.status is not None and self.status.is_final

    @property
    def has_failure_settled(self) -> bool:
        return self.status is not None and self._follower.has_failure_settled(self.status)

    def turn(self) -> None:
        """If the run can't be read now, a later turn goes on from the same place."""
        assignment = self._assignment
        try:
            run = StoredRun(assignment.store, assignment.attempt)
        except ProbeError:
            self.can_read = False
            return
        self.can_read = True
        if run.worlds.get(assignment.world):
            self._published_at_s = time.monotonic()
            self._publish(self._follower.look(run, self._publish_if_due), is_up_to_date=True)

    def close(self) -> None:
        self._outlets.close()

    def _publish_if_due(self) -> None:
        if time.monotonic() - self._published_at_s >= PUBLISH_EVERY_S:
            self._publish(self._follower.status(), is_up_to_date=False)

    def _publish(self, status: Status, *, is_up_to_date: bool) -> None:
        self.status = status
        self._outlets.update(status)
        findings = self._follower.certain(status)
        if not is_up_to_date:
            findings = [finding for finding in findings if finding.kind not in ("hang", "crash")]
        stop = self._orders.stop or (self._why_stop(status, findings) if is_up_to_date else self._error(findings))
        if stop and not self._orders.stop:
            findings = status.findings
        for finding in take_new(findings, self._assignment.seen):
            self._tell(finding, self._assignment.seen)
            if is_news(finding):
                self._outlets.tell(finding)
        if self._gives_orders:
            with contextlib.suppress(OSError):
                self._write_orders(status, stop)
        self._published_at_s = time.monotonic()

    def _error(self, findings: list[Finding]) -> str | None:
        if self._assignment.options.on_error != "stop":
            return None
        return next((finding.headline for finding in findings if is_fault(finding)), None)

    def _why_stop(self, status: Status, certain: list[Finding]) -> str | None:
        if not self._assignment.options.may_stop:
            return None
        if error := self._error(certain):
            return error
        self._watchdog = self._watchdog or Watchdog(status.num_ranks, stops_on_error=False)
        reason = self._watchdog.turn(time.monotonic(), status, set(status.finished_ranks), set(status.failed_ranks))
        if reason not in (Reason.HUNG, Reason.FAILED):
            return None
        return next((finding.headline for finding in status.findings if is_fault(finding)), reason.value)

    def _write_orders(self, status: Status, stop: str | None) -> None:
        store, attempt, world = self._assignment.store, self._assignment.attempt, self._assignment.world
        if status.is_final and status.verdict.user_results:
            stored_results.write(store, stored_results.folder_of(attempt, world), status.verdict.user_results)
        new = orders.Orders(
            time_ns=self._orders.time_ns,
            judged_step=status.judged_step,
            steps_of_findings=status.steps_of_findings,
            errors=restarts.causes_of(status.findings),
            stop=stop,
            runs_checks=self._runs_checks,
            is_final=status.is_final,
        )
        if new != self._orders or time.monotonic() - self._written_at_s >= orders.HEARTBEAT_S:
            new.time_ns = time.time_ns()
            orders.write(store, attempt, world, new)
            self._orders = new
            self._written_at_s = time.monotonic()
