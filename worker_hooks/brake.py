"""Makes the policy read less when hooks keep failing, or when recording takes nearly all of the training's time."""

from collections import deque
from types import FrameType

from probe.storage.journal.writer import Journal
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.own_code import is_recording
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.threads import Threads

# Failures count once there are this many, and this share of the rows that were written meanwhile.
MIN_FAILURES = 100
MIN_FAILED_SHARE = 0.25
# The background thread takes four samples a second. The first steps are spared, for they search and compile.
NUM_SAMPLES = 40
NUM_SPARED_STEPS = 2
# By level, the share of samples that may find the stepping thread in probe's code: 10 and 40 times the job's own time.
MAX_RECORDING_SHARE = {"step": 0.9, "auto": 0.9, "module": 0.9, "op": 0.975}


class Brake:
    """It decides between steps, one notch at a time, and never lets go.

    `limits_cost` is off when the user has asked for work that is slow by nature, such as saving tensors.
    """

    def __init__(
        self, journal: Journal, policy: Policy, diagnostics: Diagnostics, threads: Threads, *, limits_cost: bool
    ) -> None:
        self._journal = journal
        self._policy = policy
        self._diagnostics = diagnostics
        self._threads = threads
        self._limits_cost = limits_cost
        self._num_steps = 0
        self._samples: deque[bool] = deque(maxlen=NUM_SAMPLES)
        self._failures_before = 0
        self._rows_before = 0

    def sample(self, frames: dict[int, FrameType]) -> None:
        """Look where the stepping thread is. It runs on the background thread, so the hooks pay nothing for it."""
        if self._limits_cost and self._num_steps >= NUM_SPARED_STEPS:
            self._samples.append(is_recording(frames.get(self._threads.stepping_ident)))

    def forget_samples(self) -> None:
        """They have been taken during work that is bounded by other means."""
        self._samples.clear()

    def between_steps(self) -> None:
        """Call it before the policy learns of the next step."""
        self._num_steps += 1
        reason = self._failures() or self._cost()
        if reason is None:
            return
        self._samples.clear()
        remaining = self._policy.fall_back()
        if remaining is not None:
            advice = "Leave out what is to blame with `exclude`, or keep all records with brake=False"
            self._diagnostics.warn(f"brake: {remaining}", f"{reason}, so probe now records {remaining}. {advice}")

    def _failures(self) -> str | None:
        num_failures = self._diagnostics.num_failures - self._failures_before
        if num_failures < MIN_FAILURES:
            return None
        num_rows = self._journal.num_rows - self._rows_before
        self._failures_before += num_failures
        self._rows_before += num_rows
        if num_failures < MIN_FAILED_SHARE * num_rows:
            return None
        return "probe's hooks keep failing"

    def _cost(self) -> str | None:
        if len(self._samples) < NUM_SAMPLES:
            return None
        if sum(self._samples) < MAX_RECORDING_SHARE[self._policy.level] * NUM_SAMPLES:
            return None
        return "recording has taken nearly all of the job's time"
