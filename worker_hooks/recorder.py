"""Builds the parts that record a process, and hands them to a framework's hooks as one bundle."""

from collections.abc import Callable

from probe.storage.journal.writer import Journal, LateRecords
from probe.storage.layout import RankFiles
from probe.worker_hooks.brake import Brake
from probe.worker_hooks.calls import CallContext
from probe.worker_hooks.capture.batch_dumper import BatchDumper
from probe.worker_hooks.capture.cheap_tier import CheapTier
from probe.worker_hooks.capture.communication import Communication
from probe.worker_hooks.capture.device_poller import DevicePoller
from probe.worker_hooks.capture.exceptions import Exceptions
from probe.worker_hooks.capture.loop_events import LoopEvents
from probe.worker_hooks.capture.memory import MemoryWatch
from probe.worker_hooks.capture.observations import Observations
from probe.worker_hooks.capture.overflow_dumper import OverflowDumper
from probe.worker_hooks.capture.pytree import PytreeWalker
from probe.worker_hooks.capture.scalars import ScalarLog
from probe.worker_hooks.capture.spike_trigger import SpikeTrigger
from probe.worker_hooks.capture.stacks import Stacks
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.capture.tensor_dumper import TensorDumper
from probe.worker_hooks.capture.timings import StepTimer
from probe.worker_hooks.capture.triggers import Triggers
from probe.worker_hooks.config import Capture
from probe.worker_hooks.coverage import FORWARD_AND_BACKWARD_SIGNALS, Coverage
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.framework import RankInfo, Reader
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.threads import Threads
from probe.worker_hooks.writer import Writer


class Recorder:
    """A hook asks the `policy` whether to read, and has the `writer` journal it. The `clock` says where steps end.

    `find_rank` gives None while the process does not know its rank. `open_files` then takes it for a lone one.
    `flush` gets the journal to disk, and is called before each collective.
    """

    def __init__(
        self,
        capture: Capture,
        reader: Reader,
        framework_folders: tuple[str, ...],
        *,
        find_rank: Callable[[], RankInfo | None],
        open_files: Callable[[], RankFiles],
        flush: Callable[[], None],
    ) -> None:
        self.capture = capture
        self.reader = reader
        self.find_rank = find_rank
        self.journal = journal = Journal(capture.first_step)
        self.context = context = CallContext()
        self.threads = threads = Threads()
        self.policy = policy = Policy(capture, journal.sites)
        self.coverage = coverage = Coverage(journal, policy)
        self.diagnostics = diagnostics = Diagnostics(journal, coverage)
        self.clock = clock = StepClock(journal, coverage, diagnostics, threads, capture.first_step)
        self.stacks = stacks = Stacks(journal, framework_folders)
        self.pytree = PytreeWalker(reader, diagnostics)
        self.dumper = dumper = TensorDumper(journal, reader, diagnostics, open_files, capture.disk_budget_mb)
        self.triggers = triggers = Triggers(journal, policy)
        self.spikes = SpikeTrigger(is_on=capture.level == "auto" or (policy.replays and capture.monitors is not None))
        self.cheap_tier = cheap_tier = CheapTier(clock)
        self.writer = writer = Writer(
            journal, reader, policy, context, dumper, triggers, find_rank, with_crc32=capture.crc32
        )
        self.overflows = OverflowDumper(policy, writer, dumper, diagnostics, capture.max_overflows)
        self.batches = BatchDumper(policy, reader, writer, dumper, clock, diagnostics, capture.keep_batches)
        self.observations = Observations(journal, writer)
        self.loop = LoopEvents(policy, threads, context, diagnostics, self.observations)
        self.scalars = ScalarLog(journal, reader, diagnostics)
        self.timer = timer = StepTimer(journal, clock)
        self.communication = Communication(
            journal,
            policy,
            context,
            writer,
            stacks,
            clock,
            coverage,
            diagnostics,
            cheap_tier,
            threads,
            timer,
            before_issue=flush,
        )
        self.exceptions = Exceptions(journal, clock, stacks)
        self.memory = MemoryWatch(journal, stacks, threads)
        self.poller = DevicePoller(diagnostics)
        self.poller.add(self.poll_devices)
        self._pass_listeners: list[Callable[[], None]] = []
        self.brake = Brake(journal, policy, diagnostics, threads, limits_cost=_only_takes_statistics(capture))
        if capture.brake:
            clock.on_step_begin(self.brake.between_steps)
        clock.on_step_begin(triggers.begin_step)
        clock.on_step_begin(lambda: policy.begin_step(clock.step))
        clock.on_step_begin(self._time_step)

    def poll_devices(self) -> None:
        """Journal what devices have finished. It does not wait for them, but a full launch queue blocks it."""
        self.communication.queue.poll()
        self.timer.poll()
        if late := self.journal.late:
            late.poll()

    def _time_step(self) -> None:
        try:
            self.timer.begin_step()
        except Exception as error:
            self.diagnostics.fail("the times of steps", error)

    def wait_for_late_records(self, late: LateRecords | None) -> None:
        """Hold each commit until this device reader has delivered the step's records. None ends that."""
        self.journal.late = late

    def pause(self) -> None:
        """Read no tensors until the matching `resume`."""
        self.policy.pause()
        if self.context.module is not None:
            self.coverage.miss(FORWARD_AND_BACKWARD_SIGNALS)

    def resume(self) -> None:
        self.policy.resume()

    def on_pass_end(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever a model's forward or a backward pass returns to the training code."""
        self._pass_listeners.append(listener)

    def end_pass(self) -> None:
        """Tell the listeners of `on_pass_end`."""
        try:
            for listener in self._pass_listeners:
                listener()
        except Exception as error:
            self.diagnostics.fail("the overflow flag", error)


def _only_takes_statistics(capture: Capture) -> bool:
    return capture.task == "statistics" and not (
        capture.save or capture.keep_batches or capture.crc32 or capture.monitors
    )
