"""Chooses the checks for a call, and journals what they find."""

import contextlib
import pickle
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from probe.storage import events
from probe.storage.schema import PHASES
from probe.utils.globs import Patterns
from probe.worker_hooks.calls import Call
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.self_check.judge import Array, CannotRunError, Fault, Judge, Subject, is_float

MAX_SUSPECTS = 200
MAX_SAVED = 8
NUM_CONFIRMATIONS = 8


class Traits(NamedTuple):
    """What a framework's hooks know about a call, and which decides the checks that apply to it."""

    # False if the oracle would draw other random numbers, or if there are several right answers.
    has_oracle: bool = True
    # Its backward is someone's own formula.
    has_own_backward: bool = False
    device: str = "cpu"


class Checker:
    """The part of the self-check that all frameworks share. It also knows which operators fix mode replaces."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._settings = recorder.capture.self_check
        self._fixes = Patterns(self._settings.fix)
        recorder.policy.sites.track_unmatched("self_check.fix", self._fixes.unmatched)
        self._is_fixed: dict[tuple[str, str | None], bool] = {}
        self._altered: set[str] = set()
        self._seen_this_step: set[Hashable] = set()
        self._suspects: Counter[Hashable] = Counter()
        self._saved: set[Hashable] = set()
        self._num_checked = 0
        self._skipped: dict[str, str] = {}
        recorder.clock.before_step_end(self._end_step)

    def is_fixed(self, name: str, module: str | None) -> bool:
        """Whether the option `self_check.fix` names this operator."""
        key = (name, module)
        if key not in self._is_fixed:
            self._is_fixed[key] = self._fixes.match(name, module)
        return self._is_fixed[key]

    def note_fixed(self, name: str) -> None:
        """Record, once for each operator, that fix mode has changed its results."""
        if name not in self._altered:
            self._altered.add(name)
            self._recorder.diagnostics.tell("altered", "fix mode is changing this job's results")
            self._recorder.journal.event(events.Altered(name=name))

    def skip(self, name: str, reason: object) -> None:
        """Note for the step's summary why an operator was not checked."""
        first_line = str(reason).strip().partition("\n")[0]
        self._skipped.setdefault(name, first_line[:120])

    def check(self, call: Call, subject: Subject, slots: list[str], outputs: list[Array], traits: Traits) -> None:
        """Check a call that gave `outputs`, and journal its fault if it has one. `slots` are those of the inputs."""
        key = (call.site.number, call.phase, call.stack)
        is_first = key not in self._seen_this_step
        self._seen_this_step.add(key)
        try:
            with _preserve_random_state() as has_drawn, np.errstate(all="ignore"):
                fault, inputs = self._find_fault(subject, outputs, traits, is_first=is_first)
                if fault and has_drawn():
                    raise CannotRunError("it draws from Python's or numpy's generator")
        except CannotRunError as reason:
            self.skip(call.site.name, reason)
            return
        if fault:
            self._report(call, fault, dict(zip(slots, inputs, strict=True)), outputs, traits.device)

    def _find_fault(
        self, subject: Subject, outputs: list[Array], traits: Traits, *, is_first: bool
    ) -> tuple[Fault | None, list[Array]]:
        """The first fault, and the inputs that show it. Only a call site's first call in a step gets costly checks."""
        judge = Judge(subject)
        inputs = subject.inputs
        fault = judge.repeat(outputs, is_random=not traits.has_oracle)
        self._num_checked += 1
        has_oracle = traits.has_oracle and any(map(is_float, inputs)) and any(map(is_float, outputs))
        if fault or not has_oracle:
            return fault, inputs

        fault = judge.accuracy(outputs)
        if not fault and is_first and self._settings.perturb:
            instability = judge.stability()
            if instability:
                fault, inputs = instability
        if not fault and is_first and traits.has_own_backward:
            fault = judge.gradient()
        if not fault:
            return None, inputs

        # An operator that fails at random fails any check, so rule that out.
        for _ in range(NUM_CONFIRMATIONS):
            repeat_fault = judge.repeat(outputs, is_random=False)
            if repeat_fault:
                return repeat_fault, inputs
        return fault, inputs

    def _report(self, call: Call, fault: Fault, inputs: dict[str, Array], outputs: list[Array], device: str) -> None:
        recorder = self._recorder
        site = call.site
        key = (site.number, call.phase, fault.check)
        self._suspects[key] += 1
        if len(self._suspects) > MAX_SUSPECTS and self._suspects[key] == 1:
            del self._suspects[key]
            return
        is_saved = (site.name, fault.check) not in self._saved and len(self._saved) < MAX_SAVED
        if is_saved:
            self._saved.add((site.name, fault.check))
            for slot, array in inputs.items():
                recorder.writer.record(call, "suspect_input", slot, array, site=site._replace(is_saved=True))
        tensors = list(inputs.values()) if fault.check == "gradient" else outputs
        failure = events.SelfCheckFailure(
            call=call.seq,
            name=site.name,
            module=site.module,
            phase=PHASES[call.phase],
            device=device,
            source=recorder.stacks.source(call.stack),
            dtype=tensors[fault.tensor].dtype.name,
            is_saved=is_saved,
            **fault._asdict(),
        )
        recorder.journal.event(failure)

    def _end_step(self) -> None:
        if self._num_checked or self._skipped:
            self._recorder.journal.event(events.SelfCheckSummary(count=self._num_checked, skipped=self._skipped))
        self._seen_this_step.clear()
        self._num_checked = 0
        self._skipped = {}


@contextlib.contextmanager
def _preserve_random_state() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether the state has changed."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()

    def has_drawn() -> bool:
        return random.getstate() != python_state or pickle.dumps(np.random.get_state()) != pickle.dumps(numpy_state)

    try:
        yield has_drawn
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
