"""One process's recording, from installing the hooks to the last update of the rank's manifest."""

import contextlib
import os
import platform
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from importlib import metadata

from probe.storage import events, manifest, processes, unranked
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest, State, redact
from probe.storage.signals import SIGNALS
from probe.storage.weights.writer import WeightLog
from probe.utils.logs import get_logger
from probe.worker_hooks import framework, kernels
from probe.worker_hooks.adapter import Adapter
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import describe_error
from probe.worker_hooks.capture.exceptions import describe_site
from probe.worker_hooks.capture.stalls import StallWatch
from probe.worker_hooks.capture.triggers import NUM_DETAILED_STEPS
from probe.worker_hooks.config import Capture
from probe.worker_hooks.framework import RankInfo
from probe.worker_hooks.output.flusher import CoordinatorReply, Flusher, Sink
from probe.worker_hooks.output.holder import HolderDescription
from probe.worker_hooks.output.rank_output import RankOutput
from probe.worker_hooks.own_code import waits_for_device
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.signal_handlers import SignalHandlers, is_interruption

logger = get_logger(__name__)

# The session that is recording this process.
current: "Session | None" = None
# In a forked child, the parent's. Its hooks are off, but still in place.
_inherited: "list[Session]" = []

# After this many rows, a process that has joined no process group is taken for a lone one.
MAX_ROWS_WITHOUT_RANK = 100_000
MAX_CAUSES = 20
# How long a device gets to catch up with training code that has returned, and with a rank that ends otherwise.
QUEUED_WORK_S = 60.0
LAST_RECORDS_S = 2.0

_LONE_PROCESS = RankInfo(0, 1)


class Session:
    """Owns a framework's adapter, the recorder that it feeds, and the thread that gets the rows out.

    The process joins the run once it knows its rank. Until then, its rows go to an `unranked` run.
    With `only_if_training`, it is no rank unless it has a process group or trains, whatever its variables say.
    """

    def __init__(
        self,
        output: RankOutput,
        capture: Capture,
        framework_name: str,
        *,
        device: str | None = None,
        hang_timeout_s: float | None = None,
        sink: Sink | None = None,
        orders: Callable[[], CoordinatorReply] = CoordinatorReply,
        only_if_training: bool = False,
    ) -> None:
        self.adapter: Adapter = framework.load(framework_name, "adapter").Adapter()
        self.recorder = recorder = Recorder(
            capture,
            self.adapter.reader,
            self.adapter.folders,
            find_rank=self._find_rank,
            open_files=self._open_files,
            flush=self._flush,
        )
        self._output = output
        self._only_if_training = only_if_training
        self._device = device
        self._hang_timeout_s = hang_timeout_s
        self._rank_info: RankInfo | None = None
        self._files: RankFiles | None = None
        self._manifest: RankManifest | None = None
        self._unranked: tuple[RankFiles, RankManifest] | None = None
        self._stalls = StallWatch(
            recorder.journal,
            recorder.clock,
            recorder.communication,
            recorder.stacks,
            hang_timeout_s,
            is_launched=sink is not None,
        )
        self._flusher = Flusher(
            recorder.journal, recorder.clock, recorder.diagnostics, capture, sink, self._check, orders
        )
        self._signal_handlers = SignalHandlers()
        self._join_lock = threading.RLock()
        self._end_lock = threading.Lock()
        self._ending: Ending | None = None
        self._has_withdrawn = False
        self._num_steps_of_findings = 0

    @property
    def files(self) -> RankFiles | None:
        """None until this process has joined the run."""
        return self._files

    @property
    def world_size(self) -> int:
        return (self._rank_info or _LONE_PROCESS).world_size

    def start(self) -> None:
        """Install the hooks. Raises OSError if the run can't be written."""
        global current
        while _inherited:
            _inherited.pop()._uninstall_in_child()
        rank_info = self._find_rank()
        if rank_info is not None:
            self._join(rank_info)
        elif not self._only_if_training:
            self._open_unranked()
        self.recorder.clock.on_step_begin(self._after_step)
        try:
            self.adapter.install(self.recorder)
            self._log_weights()
        except BaseException:
            self.adapter.uninstall()
            self._remove_unranked()
            self._note_failed_start()
            raise
        # After the adapter's, which may take more records.
        self.recorder.clock.before_step_end(self._fetch_late_rows)
        current = self
        self._flusher.start()
        self.recorder.poller.start()
        self._signal_handlers.install()

    def close(self, error: BaseException | None = None, *, is_stopped: bool = False) -> Ending:
        """Called by the training thread when its code has returned or raised, perhaps since it was told to stop."""
        try:
            if self._only_if_training and not self.recorder.clock.is_training and self._find_rank() is None:
                self.withdraw()
            return self._close(error, is_stopped)
        finally:
            self._signal_handlers.uninstall()

    def _close(self, error: BaseException | None, is_stopped: bool) -> Ending:
        global current
        if self._has_withdrawn:
            return Ending(state="returned")
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            if error is None:
                self.adapter.finish()
                self._await_device(QUEUED_WORK_S)
            elif isinstance(error, Exception) and self.recorder.policy.replays:
                # The job may have raised over a NaN, which can still be replayed.
                self._await_device(LAST_RECORDS_S)
        except Exception as failure:
            self.recorder.diagnostics.fail("the last step", failure, SIGNALS)
        finally:
            self.recorder.clock.fetch()
            self.adapter.uninstall()
            current = None
        if error is None:
            return self.end("returned")
        if is_stopped:
            return self.end("stopped")
        if isinstance(error, KeyboardInterrupt):
            return self.end("interrupted")
        return self.end("raised", **self._describe_crash(error))

    def withdraw(self) -> bool:
        """Stop without a trace, unless this process is known to be a rank. It has turned out to only start them."""
        global current
        with self._join_lock:
            if self._manifest is not None:
                return False
            self.recorder.policy.turn_off()
            self._has_withdrawn = True
        self._flusher.stop()
        self.recorder.poller.stop()
        self.adapter.uninstall()
        self.recorder.journal.close()
        self._remove_unranked()
        current = None
        self._signal_handlers.uninstall()
        return True

    def end(self, state: State, **details: object) -> Ending:
        """Finish the files. Any thread may call this, and the first one decides how the rank ended."""
        self._flusher.stop()
        with self._end_lock:
            if self._ending is None:
                self._ending = Ending.model_validate({"state": state, "time_ns": time.time_ns(), **details})
                try:
                    self._join(self._find_rank() or _LONE_PROCESS)
                    self._close_journal(self._ending.state)
                    self._close_output(self._ending)
                except Exception as error:
                    if is_interruption(error):
                        raise
                    logger.warning(f"this rank's files are incomplete: {error}")
                finally:
                    self.recorder.poller.stop()
                    kernels.stop_timing_gc()
                    self._remove_unranked()
                    self._signal_handlers.is_deferring = False
            return self._ending

    def ending_after(self, error: BaseException | None) -> Ending:
        """How this rank counts as having ended, if it is killed before it is given more work. Its rows are written."""
        self._fetch_late_rows()
        self._flush()
        if error is None:
            return Ending(state="stopped", time_ns=time.time_ns())
        return Ending.model_validate({"state": "raised", "time_ns": time.time_ns(), **self._describe_crash(error)})

    def _log_weights(self) -> None:
        store = self._output.store
        if store is not None and self.recorder.capture.weight_sync and self.recorder.policy.reads_values:
            holder = HolderDescription(self.adapter.rank_info, self.adapter.agree_on, lambda: self._files)
            self.adapter.log_weights(WeightLog(store), holder)

    def _note_failed_start(self) -> None:
        """The job may go on, and a manifest that says `running` would later read as a crash."""
        if self._files is not None and self._manifest is not None:
            self._manifest.ending = Ending(state="stopped", time_ns=time.time_ns())
            self._manifest.unwritten = "probe could not install its hooks"
            with contextlib.suppress(OSError):
                manifest.write_rank(self._files, self._manifest)
            self._output.close()

    def _uninstall_in_child(self) -> None:
        self.adapter.uninstall()
        self._signal_handlers.uninstall()

    def _describe_crash(self, error: BaseException) -> dict[str, object]:
        """The fields of an `Ending`. Libraries wrap errors in their own, and the first one tells where it happened."""
        chain = _causes(error)
        summary = describe_error(chain[-1])
        if describe_error(error) != summary:
            summary += f", then {describe_error(error)}"
        details: dict[str, object] = {
            "error": redact(summary),
            "source": self._first_source(chain),
            "traceback": redact(_format_without_probe(error)),
            "call": None,
            "where": None,
        }
        call = self.recorder.exceptions.call_that_raised(chain)
        if call is not None:
            details["where"] = describe_site(call.site)
            if call.seq >= 0:
                details["call"] = call.seq
        return details

    def _first_source(self, chain: list[BaseException]) -> str | None:
        """The user's line in the earliest of the exceptions that has one."""
        for error in reversed(chain):
            _, source = self.recorder.stacks.describe(traceback.walk_tb(error.__traceback__))
            if source:
                return source
        return None

    def _close_journal(self, state: State) -> None:
        recorder = self.recorder
        if state in ("raised", "stopped"):
            recorder.batches.save()
        if state in ("stopped", "interrupted"):
            self._stalls.report(events.LastPosition)
        if not self._await_device(LAST_RECORDS_S):
            recorder.coverage.miss(SIGNALS)
            recorder.journal.event(events.Gap(reason="the device had not finished its last records"))
        recorder.poller.stop()
        recorder.policy.turn_off()
        unmatched = recorder.policy.sites.unmatched()
        if any(unmatched.values()):
            recorder.journal.event(events.UnmatchedPatterns(patterns=unmatched))
        recorder.clock.close()
        recorder.journal.close()

    def _close_output(self, ending: Ending) -> None:
        if self._files is None or self._manifest is None:
            return
        self._manifest.ending = ending
        self._manifest.num_segments = self.recorder.journal.segment
        self._manifest.is_journal_ended = self.recorder.journal.is_ended
        self._manifest.unwritten = self.recorder.journal.write_error
        try:
            manifest.write_rank(self._files, self._manifest)
        finally:
            self._flusher.drain(self._files, self._manifest)
            self._output.close()

    @waits_for_device
    def _await_device(self, timeout_s: float) -> bool:
        """Whether all records have come. The device may be stuck in a collective, or have failed."""
        late = self.recorder.journal.late
        if late is None:
            return True
        poller = self.recorder.poller
        queue = self.recorder.communication.queue
        deadline_s = time.monotonic() + timeout_s
        requested = late.request()
        while queue.is_awaited or not late.has_collected(requested):
            if poller.has_failed or time.monotonic() >= deadline_s:
                break
            poller.wake()
            time.sleep(0.001)
        return late.has_collected(requested) and not poller.has_failed

    def _fetch_late_rows(self) -> None:
        if late := self.recorder.journal.late:
            late.request()
        self.recorder.poll_devices()

    def _find_rank(self) -> RankInfo | None:
        known = self._rank_info or self.adapter.rank_info()
        return known if self._only_if_training else known or _rank_from_environment()

    def _new_manifest(self, rank_info: RankInfo) -> RankManifest:
        own_versions = {"probe": metadata.version("rankprobe"), "python": platform.python_version()}
        return RankManifest(
            world_size=rank_info.world_size,
            process=processes.this_process(),
            alive_ns=time.time_ns(),
            device=self._device,
            versions=own_versions | self.adapter.versions,
            config=self.recorder.capture.model_dump(mode="json"),
            hang_timeout_s=self._hang_timeout_s,
        )

    def _open_unranked(self) -> None:
        rank = self._new_manifest(_LONE_PROCESS)
        files = self._output.open_unranked(rank)
        if files is not None:
            self._unranked = (files, rank)
            self.recorder.journal.open(files, is_provisional=True)

    def _remove_unranked(self) -> None:
        if self._unranked is not None:
            files, _ = self._unranked
            self._unranked = None
            unranked.remove(files)

    def _join(self, rank_info: RankInfo) -> None:
        """Become this rank of the run, and open its files. Only the first call counts."""
        with self._join_lock:
            if self._manifest is not None or self._has_withdrawn:
                return
            self._manifest = self._new_manifest(rank_info)
            self._rank_info = rank_info
            self.recorder.policy.set_rank(rank_info.rank)
            self.recorder.threads.is_lone_process = rank_info.world_size == 1
            group_token = self.adapter.agree_on(uuid.uuid4().hex)
            self._files = self._output.open(rank_info._replace(group_token=group_token), self._manifest)
            self.recorder.journal.open(self._files)
            self._remove_unranked()
            self.recorder.dumper.save_waiting()
            self._flusher.send_manifest(self._manifest)

    def _join_if_known(self, *, or_as_lone_process: bool) -> None:
        if self._manifest is not None:
            return
        rank_info = self._find_rank()
        if rank_info is None and not or_as_lone_process:
            return
        try:
            self._join(rank_info or _LONE_PROCESS)
        except OSError as error:
            logger.warning(f"nothing more is recorded, for the run can't be written: {error}")
            self.recorder.policy.turn_off()

    def _open_files(self) -> RankFiles:
        self._join(self._find_rank() or _LONE_PROCESS)
        assert self._files is not None
        return self._files

    def _flush(self) -> None:
        self._join_if_known(or_as_lone_process=False)
        self.recorder.journal.flush()

    def _after_step(self) -> None:
        journal = self.recorder.journal
        may_be_idle = self._only_if_training and not self.recorder.clock.is_training
        self._join_if_known(or_as_lone_process=journal.has_ended_step and not may_be_idle)
        journal.flush(may_roll=True)
        if journal.write_error:
            self.recorder.diagnostics.warn("journal", f"records are being lost, for {journal.write_error}")

    def _check(self) -> None:
        """Runs on the flusher's thread, at each of its turns."""
        num_rows = self.recorder.journal.num_rows + self.recorder.scalars.num_rows
        self._join_if_known(or_as_lone_process=num_rows > MAX_ROWS_WITHOUT_RANK)
        self._watch_threads()
        self.recorder.memory.sample_host()
        self._write_heartbeat()
        reply = self._flusher.reply
        if len(reply.steps_of_findings) > self._num_steps_of_findings:
            self._num_steps_of_findings = len(reply.steps_of_findings)
            self.recorder.policy.ask_for_detail(NUM_DETAILED_STEPS)
        if reply.has_error:
            self.recorder.batches.save()
        if reply.stop_as:
            self.end(reply.stop_as)

    def _watch_threads(self) -> None:
        """The frames keep the job's variables alive, so no file is read while they are held: the job runs meanwhile."""
        frames = stacks.frames_of_other_threads()
        self.recorder.brake.sample(frames)
        self._stalls.check(frames)

    def _write_heartbeat(self) -> None:
        """A reader on another host has no other way to tell a quiet rank from a lost one."""
        with self._join_lock:
            if self._unranked is not None:
                files, rank = self._unranked
            elif self._files is not None and self._manifest is not None:
                files, rank = self._files, self._manifest
            else:
                return
            now_ns = time.time_ns()
            if now_ns - rank.alive_ns < manifest.HEARTBEAT_S * 1e9:
                return
            rank.alive_ns = now_ns
            rank.unwritten = self.recorder.journal.write_error
            with contextlib.suppress(OSError):
                manifest.write_rank(files, rank)


def _rank_from_environment() -> RankInfo | None:
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return RankInfo(int(rank), int(world_size))
    return None


def _causes(error: BaseException) -> list[BaseException]:
    """The exception, then its cause, and so on."""
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < MAX_CAUSES:
        chain.append(chain[-1].__cause__)
    return chain


def _format_without_probe(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not stacks.is_launcher(frame.filename)]
    return "".join(summary.format())[-20_000:]


def _turn_off_in_child() -> None:
    """A forked loader worker inherits the hooks, the journal and perhaps a held lock."""
    global current
    if current is not None:
        current.recorder.policy.turn_off()
        current._signal_handlers.is_deferring = False
        _inherited.append(current)
        current = None


os.register_at_fork(after_in_child=_turn_off_in_child)
