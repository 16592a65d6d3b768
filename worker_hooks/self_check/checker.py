"""Chooses the checks for a call, and journals what they find."""

import contextlib
import random
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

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
    # The oracle would draw other numbers, or has several right answers.
    has_oracle: bool = True
    # Its backward is someone's own formula.
    has_own_backward: bool = False
    device: str = "cpu"


class Checker:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, recorder.capture.self_check
        self._fixes = Patterns(self._settings.fix)
        recorder.policy.sites.track_unmatched("self_check.fix", self._fixes.unmatched)
        self._is_fixed: dict[tuple[str, str | None], bool] = {}
        self._altered: set[str] = set()
        self._thorough: set[Hashable] = set()
        self._suspects: Counter[Hashable] = Counter()
        self._saved: set[Hashable] = set()
        self._num_checked = 0
        self._skipped: dict[str, str] = {}
        recorder.clock.before_step_end(self._end_step)

    def is_fixed(self, name: str, module: str | None) -> bool:
        if (key := (name, module)) not in self._is_fixed:
            self._is_fixed[key] = self._fixes.match(name, module)
        return self._is_fixed[key]

    def note_fixed(self, name: str) -> None:
        if name not in self._altered:
            self._altered.add(name)
            self._recorder.diagnostics.tell("altered", "fix mode is changing this job's results")
            self._recorder.journal.event(events.Altered(name=name))

    def skip(self, name: str, reason: object) -> None:
        self._skipped.setdefault(name, str(reason).strip().partition("\n")[0][:120])

    def check(self, call: Call, subject: Subject, slots: list[str], outputs: list[Array], traits: Traits) -> None:
        """The costly checks are made at each place's first call in a step. `slots` are those of the inputs."""
        key = (call.site.number, call.phase, call.stack)
        is_first, judge, inputs = key not in self._thorough, Judge(subject), subject.inputs
        self._thorough.add(key)
        has_oracle = traits.has_oracle and any(map(is_float, inputs)) and any(map(is_float, outputs))
        try:
            with _random_state_kept(), np.errstate(all="ignore"):
                fault = judge.repeat(outputs, is_random=not traits.has_oracle)
                self._num_checked += 1
                if has_oracle:
                    fault = fault or judge.accuracy(outputs)
                    if not fault and is_first and self._settings.perturb:
                        fault, inputs = judge.stability() or (None, inputs)
                    if not fault and is_first and traits.has_own_backward:
                        fault = judge.gradient()
                    if fault and fault.check != "repeat":  # an operator that fails at random fails any check
                        repeats = (judge.repeat(outputs, is_random=False) for _ in range(NUM_CONFIRMATIONS))
                        fault = next(filter(None, repeats), fault)
        except CannotRunError as reason:
            self.skip(call.site.name, reason)
        else:
            if fault:
                self._report(call, fault, dict(zip(slots, inputs, strict=True)), outputs, traits.device)

    def _report(self, call: Call, fault: Fault, inputs: dict[str, Array], outputs: list[Array], device: str) -> None:
        recorder, site = self._recorder, call.site
        self._suspects[key := (site.number, call.phase, fault.check)] += 1
        if len(self._suspects) > MAX_SUSPECTS and self._suspects[key] == 1:
            del self._suspects[key]
            return
        is_saved = (site.name, fault.check) not in self._saved and len(self._saved) < MAX_SAVED
        if is_saved:
            self._saved.add((site.name, fault.check))
            for slot, array in inputs.items():
                recorder.writer.record(call, "suspect_input", slot, array, site=site._replace(is_saved=True))
        dtype = (list(inputs.values()) if fault.check == "gradient" else outputs)[fault.tensor].dtype.name
        place: dict[str, Any] = {
            "call": call.seq,
            "name": site.name,
            "module": site.module,
            "phase": PHASES[call.phase],
            "device": device,
        }
        source = recorder.stacks.source(call.stack)
        recorder.journal.event(
            events.SelfCheckFailure(**place, source=source, dtype=dtype, is_saved=is_saved, **fault._asdict())
        )

    def _end_step(self) -> None:
        if self._num_checked or self._skipped:
            self._recorder.journal.event(events.SelfCheckSummary(count=self._num_checked, skipped=self._skipped))
        self._thorough.clear()
        self._num_checked, self._skipped = 0, {}


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
