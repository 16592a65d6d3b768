"""A rank's part in the live verdict under `attach`: it follows the watcher's orders, and rank 0 runs the watcher."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from probe.live.assignment import Assignment
from probe.live.watcher_client import WatcherClient
from probe.storage import orders, processes
from probe.storage.remote.stores import Folder, Store
from probe.utils import formatting
from probe.utils.logs import get_logger
from probe.worker_hooks.live_config import Live
from probe.worker_hooks.output.flusher import CoordinatorReply
from probe.worker_hooks.output.rank_output import UPLOAD_EVERY_S
from probe.worker_hooks.session import Session
from probe.worker_hooks.signal_handlers import is_interruption

if TYPE_CHECKING:
    from probe.analysis.finding import Finding

logger = get_logger(__name__)

TURN_S = 0.25
# All ranks together read the orders about this often.
READS_PER_S = 500
# A rank that is told to stop and ends no step in this time is ended from outside.
STOP_GRACE_S = 3.0
AWAIT_PEERS_S = 5.0
MAX_SAVE_S = 600.0
AWAIT_VERDICT_S = 30.0
_POLL_S = 0.05


class AttachedRank:
    """Its thread alone waits for the run's store, unless the job has asked to be stopped at an error."""

    def __init__(self, store: Store, options: Live, on_finding: Callable[[Any], object] | None) -> None:
        self._store = store
        # Only these fields, since the watcher needs no others.
        self._options = Live.model_construct(**{name: getattr(options, name) for name in Live.model_fields})
        self._on_finding = on_finding
        self._pickled_checks: bytes | None = None
        self._pid = os.getpid()
        self._client: WatcherClient | None = None
        self._orders: orders.Orders | None = None
        # By the monotonic clock.
        self._read_at_s = self._changed_at_s = 0.0
        self._stop_seen_at_s: float | None = None
        self._has_raised = False
        self._is_leaving = False
        self._is_exiting = False
        self._num_saving = 0
        self._given_up_step = -1
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="probe-live", daemon=True)

    @property
    def reply(self) -> CoordinatorReply:
        """As a coordinator's. Compaction does not wait for a watcher that has fallen silent."""
        last = self._orders
        if last is None:
            return CoordinatorReply()
        return CoordinatorReply(
            has_error=bool(last.errors),
            steps_of_findings=last.steps_of_findings,
            judged_step=last.judged_step if self._is_watched else None,
        )

    def run_checks(self, pickled: bytes) -> None:
        """Have the watcher run the user's checks. Call it before `around`."""
        if self._options.live:
            self._pickled_checks = pickled

    @contextlib.contextmanager
    def around(self, session: Session) -> Iterator[None]:
        """The training goes inside. It takes a session that has started, and closes it."""
        self._session = session
        error: BaseException | None = None
        try:
            self._start()
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            stop = self._finish(error)
        if stop:
            raise stop_error(stop)

    def tell(self, finding: "Finding") -> None:
        """Of a finding that this rank has made itself."""
        from probe.live import notifier

        notifier.log(finding)
        notifier.call_back(self._on_finding, finding)

    def await_check_results(self) -> bool:
        """Whether the watcher has stored what the user's checks found. It is for the last rank to end."""
        if self._pickled_checks is None:
            return False
        deadline_s = time.monotonic() + AWAIT_VERDICT_S
        while time.monotonic() < deadline_s:
            self._read()
            if self._orders and (self._orders.is_final or not self._orders.runs_checks):
                return self._orders.runs_checks
            time.sleep(_POLL_S)
        return False

    @property
    def _is_watched(self) -> bool:
        return time.monotonic() - self._changed_at_s < orders.SILENT_AFTER_S

    def _start(self) -> None:
        if self._options.may_stop:
            self._session.recorder.clock.on_step_begin(self._stop_if_told)
        if self._options.on_error == "stop":
            self._session.adapter.guard_checkpoints(self._saving)
        if self._options.live:
            self._thread.start()

    def _finish(self, error: BaseException | None) -> str | None:
        """Returns why the job is stopped, if it is. A job that was told to end is not held up."""
        # A block that is never left, as in an actor, gets GeneratorExit when the interpreter ends.
        waits = not isinstance(error, KeyboardInterrupt | GeneratorExit)
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        is_live = self._options.live and self._pid == os.getpid()
        stop = None
        self._is_leaving = True
        try:
            if is_live and waits:
                stop = self._why_stopped(error)
        finally:
            try:
                self._session.close(error, is_stopped=stop is not None)
            finally:
                if is_live:
                    self._close(waits=waits, has_failed=error is not None and stop is None)
        if stop:
            self._await_peers()
        return stop

    def _why_stopped(self, error: BaseException | None) -> str | None:
        """A peer that has stopped may have made this rank's collective raise."""
        if not self._options.may_stop:
            return None
        if error is None and self._options.on_error == "stop":
            self._await_verdict()
        else:
            self._read()
        return self._orders.stop if self._orders else None

    def _close(self, *, waits: bool, has_failed: bool) -> None:
        self._closing.set()
        try:
            self._thread.join(None if self._is_exiting else STOP_GRACE_S)
            if not self._thread.is_alive() and (client := self._client_if_rank_0()):
                client.close(waits=waits, has_failed=has_failed)
        except Exception as failure:
            if is_interruption(failure):
                raise
            logger.warning("the job's end has not been judged (%s)", formatting.error_summary(failure))

    def _run(self) -> None:
        while True:
            try:
                self._turn()
            except Exception as error:
                logger.warning("this rank no longer follows the live verdict (%s)", formatting.error_summary(error))
                return
            if self._closing.wait(TURN_S):
                return

    def _turn(self) -> None:
        if client := self._client_if_rank_0():
            client.serve()
        interval_s = TURN_S if self._options.may_stop else 1.0
        if not isinstance(self._store, Folder):
            interval_s = UPLOAD_EVERY_S
        if time.monotonic() - self._read_at_s >= max(interval_s, self._session.world_size / READS_PER_S):
            self._read()
        if self._stop_seen_at_s is not None:
            grace_s = MAX_SAVE_S if self._num_saving else STOP_GRACE_S
            if time.monotonic() - self._stop_seen_at_s >= grace_s and not self._is_leaving:
                self._end_process()

    def _client_if_rank_0(self) -> WatcherClient | None:
        files = self._session.files
        if self._client is None and files is not None and files.rank == 0:
            options = self._options
            assignment = Assignment(self._store, files.attempt, files.world, options, processes.this_process())
            assignment.pickled_checks = self._pickled_checks
            is_urgent = options.may_stop or options.has_outlets or bool(self._on_finding or self._pickled_checks)
            self._client = WatcherClient(assignment, self._on_finding, is_urgent=is_urgent)
        return self._client

    def _read(self) -> None:
        files = self._session.files
        if files is None:
            return
        latest = orders.read(self._store, files.attempt, files.world)
        self._read_at_s = time.monotonic()
        if latest is not None and latest != self._orders:
            self._changed_at_s = self._read_at_s
            self._orders = latest
            if latest.stop and self._options.may_stop:
                self._stop_seen_at_s = self._stop_seen_at_s or self._read_at_s

    def _stop_if_told(self) -> None:
        if self._stop_seen_at_s is not None and not (self._has_raised or self._is_leaving) and self._pid == os.getpid():
            self._raise_stop()

    def _raise_stop(self) -> NoReturn:
        assert self._orders is not None and self._orders.stop is not None
        self._has_raised = True
        raise stop_error(self._orders.stop)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Around the writing of a checkpoint. It begins only once all finished steps are known to be good."""
        if self._pid == os.getpid():
            self._await_verdict()
            if self._stop_seen_at_s is not None:
                self._raise_stop()
        self._num_saving += 1
        try:
            yield
        finally:
            self._num_saving -= 1

    def _await_verdict(self) -> None:
        recorder = self._session.recorder
        step = recorder.clock.step
        if step in (recorder.capture.first_step, self._given_up_step) or self._session.files is None:
            return
        deadline_s = time.monotonic() + AWAIT_VERDICT_S
        while not (self._orders and (self._orders.stop or self._orders.judged_step >= step)):
            if time.monotonic() >= deadline_s or (self._orders and not self._is_watched):
                self._given_up_step = step
                logger.warning("the job goes on without a verdict on step %d, which has not come in time", step - 1)
                return
            time.sleep(_POLL_S)
            self._read()

    def _end_process(self) -> None:
        """The training thread is stuck, or has caught the stop."""
        assert self._orders is not None and self._orders.stop is not None
        self._is_exiting = True
        self._session.end("stopped")
        if self._client is not None:
            self._client.close(waits=True, has_failed=True)
        stop = stop_error(self._orders.stop)
        self._await_peers()
        exit_now(stop)

    def _await_peers(self) -> None:
        """Once this process is gone, their collectives fail, and their files would no longer show where they stood."""
        deadline_s = (self._stop_seen_at_s or 0) + STOP_GRACE_S + AWAIT_PEERS_S
        while time.monotonic() < deadline_s and not (self._orders and self._orders.is_final):
            time.sleep(TURN_S)
            self._read()


def stop_error(reason: str) -> SystemExit:
    """No `except Exception` of the job catches it. Python prints its text, and exits with 1."""
    return SystemExit(f"probe: the job is stopped: {formatting.printable(reason)}")


def exit_now(error: SystemExit) -> NoReturn:
    """For where it can't be raised."""
    with contextlib.suppress(Exception):
        print(error.code, file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(1)
