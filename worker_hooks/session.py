"""One process's recording, from installing the hooks to the rank's last word in the manifest."""

import contextlib
import os
import platform
import threading
import time
import traceback
import uuid
from importlib import metadata

from probe.storage import events, manifest, processes
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest, State, redact
from probe.utils.logs import get_logger
from probe.worker_hooks import framework
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.communication import describe_error
from probe.worker_hooks.capture.stalls import StallWatch
from probe.worker_hooks.config import Capture
from probe.worker_hooks.framework import Adapter, RankInfo
from probe.worker_hooks.output.flusher import CoordinatorReply, Flusher, Sink
from probe.worker_hooks.output.rank_output import RankOutput
from probe.worker_hooks.recorder import Recorder

logger = get_logger(__name__)

# The session that is recording this process.
current: "Session | None" = None

# A process that may yet join a process group holds this many rows in memory before it is taken for a lone one.
MAX_ROWS_WITHOUT_RANK = 100_000
MAX_CAUSES = 20
# How long a device gets to catch up with training code that has returned, and with a rank that ends otherwise.
QUEUED_WORK_S = 60.0
LAST_RECORDS_S = 2.0


class Session:
    def __init__(
        self,
        home: RankOutput,
        capture: Capture,
        framework_name: str,
        *,
        device: str | None = None,
        hang_timeout_s: float | None = None,
        sink: Sink | None = None,
    ) -> None:
        self.adapter: Adapter = framework.load(framework_name, "adapter").Adapter()
        self.recorder = Recorder(capture, self.adapter.reader, self.adapter.folders)
        self._home, self._device, self._hang_timeout_s = home, device, hang_timeout_s
        self._sink = sink
        self._files: RankFiles | None = None
        self._manifest: RankManifest | None = None
        self._stalls = StallWatch(self.recorder, hang_timeout_s)
        self._pump = Flusher(self.recorder, sink, self._check)
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._ending: Ending | None = None
        self._has_withdrawn = False

    def start(self) -> None:
        global current
        recorder = self.recorder
        if place := self._place():
            self._join(place)
        recorder.find_place, recorder.own_files = self._place, self._own_files
        recorder.communication.before_issue = self._flush
        recorder.step_listeners.append(self._after_step)
        try:
            self.adapter.install(recorder)
        except BaseException:
            self.adapter.uninstall()
            raise
        current = self
        self._pump.start()

    def close(self, error: BaseException | None = None) -> Ending:
        """Called by the training thread when its code has returned or raised."""
        global current
        if self._has_withdrawn:
            return Ending(state="returned")
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            if error is None:
                self.adapter.finish()
                self._await_device(QUEUED_WORK_S)
        except Exception as failure:
            self.recorder.fail("the last step", failure)
        finally:
            self.recorder.clock.fetch()
            self.adapter.uninstall()
            current = None
        if error is None or isinstance(error, KeyboardInterrupt):
            return self.end("interrupted" if error else "returned")
        # Libraries wrap errors in their own, and the first one tells where it happened.
        chain = _causes(error)
        raised_in = self.recorder.raised_in
        call = raised_in[1] if raised_in and raised_in[0] in map(id, chain) else None
        sources = (self.recorder.stacks.describe(traceback.walk_tb(each.__traceback__))[1] for each in chain[::-1])
        return self.end(
            "raised",
            error=redact(", then ".join(dict.fromkeys(map(describe_error, (chain[-1], error))))),
            source=next(filter(None, sources), None),
            traceback=redact(_format_without_probe(error)),
            call=call.seq if call and call.seq >= 0 else None,
            where=_where(call.site.name, call.site.module) if call else None,
        )

    def withdraw(self) -> bool:
        """Stop without a trace, unless this process is known to be a rank. It has turned out to only start them."""
        global current
        with self._lock:
            if self._manifest is not None:
                return False
            self.recorder.is_on = self.recorder.is_active = False
            self._has_withdrawn = True
        self._pump.stop()
        self.adapter.uninstall()
        current = None
        return True

    def end(self, state: State, **details: object) -> Ending:
        """Finish the files. Any thread may call this, and the first one decides how the rank ended."""
        self._pump.stop()
        with self._closing:
            if self._ending is None:
                self._ending = Ending.model_validate({"state": state, "time_ns": time.time_ns(), **details})
                try:
                    self._finish_files(self._ending)
                except Exception as error:
                    logger.warning(f"this rank's files are incomplete: {error}")
            return self._ending

    def _finish_files(self, ending: Ending) -> None:
        recorder, journal = self.recorder, self.recorder.journal
        self._join(self._place() or RankInfo(0, 1))
        if ending.state in ("raised", "stopped"):
            recorder.keeper.save_batches()
        if ending.state in ("stopped", "interrupted"):
            self._stalls.report(events.LastPosition)
        if not self._await_device(LAST_RECORDS_S):
            journal.event(events.Gap(reason="the device had not finished its last records"))
        recorder.is_on = recorder.is_active = False
        recorder.step_listeners.clear()
        recorder.clock.before_commit.clear()
        unmatched = {option: sorted(globs) for option, globs in recorder.unmatched.items()}
        if any(unmatched.values()):
            journal.event(events.UnmatchedPatterns(patterns=unmatched))
        recorder.clock.close()
        journal.close()
        if self._files is not None and self._manifest is not None:
            self._manifest.ending, self._manifest.num_segments = ending, journal.segment
            self._manifest.unwritten = journal.write_error
            try:
                manifest.write_rank(self._files, self._manifest)
            finally:
                self._pump.drain(self._files, self._manifest)
                self._home.close()

    def _await_device(self, patience_s: float) -> bool:
        """Whether all records have come. The device may be stuck in a collective, or have failed."""
        late, communication = self.recorder.journal.late, self.recorder.communication
        deadline_s = time.monotonic() + patience_s
        try:
            sent = late.send_off() if late else []
            while late and (communication.enqueued or not late.has_collected(sent)) and time.monotonic() < deadline_s:
                time.sleep(0.001)
                late.collect()
                communication.poll_devices()
        except RuntimeError:
            self.recorder.journal.late = None
            return False
        return late is None or late.has_collected(sent)

    def _place(self) -> RankInfo | None:
        rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        in_environment = rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)
        return self.adapter.place() or (RankInfo(int(rank), int(world_size)) if in_environment else None)

    def _join(self, place: RankInfo) -> None:
        with self._lock:
            if self._manifest is not None or self._has_withdrawn:
                return
            self._manifest = RankManifest(
                world_size=place.world_size,
                process=processes.this_process(),
                alive_ns=time.time_ns(),
                device=self._device,
                versions={"probe": metadata.version("rankprobe"), "python": platform.python_version()}
                | self.adapter.versions,
                config=self.recorder.capture.model_dump(mode="json"),
                hang_timeout_s=self._hang_timeout_s,
            )
            self.recorder.set_place(place)
            place = place._replace(group_token=self.adapter.agree_on(uuid.uuid4().hex))
            self._files = self._home.open(place, self._manifest)
            self.recorder.journal.open(self._files)
            self.recorder.keeper.save_waiting()
            self._pump.introduce(self._manifest)

    def _join_if_known(self, *, must: bool) -> None:
        if self._manifest is None and (place := self._place() or (RankInfo(0, 1) if must else None)):
            try:
                self._join(place)
            except OSError as error:
                logger.warning(f"nothing more is recorded, for the run can't be written: {error}")
                self.recorder.is_on = self.recorder.is_active = False

    def _own_files(self) -> RankFiles:
        self._join(self._place() or RankInfo(0, 1))
        assert self._files is not None
        return self._files

    def _flush(self) -> None:
        self._join_if_known(must=False)
        self.recorder.journal.flush()

    def _after_step(self) -> None:
        journal = self.recorder.journal
        self._join_if_known(must=journal.has_ended_step)
        journal.flush(may_roll=True)
        if journal.write_error:
            self.recorder.warn("journal", f"records are being lost, for {journal.write_error}")

    def _check(self) -> None:
        self._join_if_known(must=self.recorder.journal.num_rows > MAX_ROWS_WITHOUT_RANK)
        self._stalls.check()
        self._beat()
        reply = self._sink.reply if self._sink else CoordinatorReply()
        if reply.has_error:
            self.recorder.keeper.save_batches()
        if reply.stop_as:
            self.end(reply.stop_as)

    def _beat(self) -> None:
        """A reader on another host has no other way to tell a quiet rank from a lost one."""
        rank, now_ns = self._manifest, time.time_ns()
        if self._files is not None and rank is not None and now_ns - rank.alive_ns >= manifest.HEARTBEAT_S * 1e9:
            rank.alive_ns, rank.unwritten = now_ns, self.recorder.journal.write_error
            with contextlib.suppress(OSError):
                manifest.write_rank(self._files, rank)


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while chain[-1].__cause__ is not None and len(chain) < MAX_CAUSES:
        chain.append(chain[-1].__cause__)
    return chain


def _where(name: str, module: str | None) -> str:
    return name if module in (None, name) else f"{name} ({module})"


def _format_without_probe(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not stacks.is_launcher(frame.filename)]
    return "".join(summary.format())[-20_000:]


def _leave_child_alone() -> None:
    """A forked loader worker inherits the hooks, the journal and perhaps a held lock."""
    global current
    if current is not None:
        current.recorder.is_on = current.recorder.is_active = False
        current = None


os.register_at_fork(after_in_child=_leave_child_alone)
