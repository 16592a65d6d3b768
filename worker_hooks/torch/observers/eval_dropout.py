"""Notices dropout that stays on while the whole model is in eval mode."""

import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from probe.worker_hooks.capture import stacks
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer

NUM_FIRST_PASSES = 4
MAX_EVENTS = 200_000
_FUNCTIONS = frozenset(
    (
        "alpha_dropout", "alpha_dropout_", "dropout", "dropout_", "feature_alpha_dropout", "feature_alpha_dropout_",
        "feature_dropout", "feature_dropout_", "scaled_dot_product_attention",
    )
)  # fmt: skip


@dataclass
class _Evaluations:
    num_passes: int = 0
    # The step in which one of them first drew random numbers.
    drew_at: int | None = None
    is_settled: bool = False


class EvalDropoutObserver(Observer):
    """A model may well sample in eval mode. So after a pass that has, the next is profiled to see what draws.

    A torch function mode could tell as well, but attention takes another path under one.
    """

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._evaluations: weakref.WeakKeyDictionary[ModuleEntry, _Evaluations] = weakref.WeakKeyDictionary()
        # Of the pass that is being profiled.
        self._entry: ModuleEntry | None = None
        self._first_step = 0
        self._num_events = 0
        self._state_before_call: dict[str, Any] | None = None
        # A bound method is a new object each time.
        self._profile = self._on_event

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        self._stop()
        evaluations = self._evaluations.get(entry)
        if evaluations is None or evaluations.drew_at is None or evaluations.is_settled:
            return
        if not self._is_all_in_eval_mode(entry):
            return
        evaluations.is_settled = True
        if sys.getprofile() is None and not self._registry.has_hidden_calls:
            self._entry = entry
            self._first_step = evaluations.drew_at
            self._num_events = 0
            sys.setprofile(self._profile)

    def after_model(self, entry: ModuleEntry, output: Any, random_state: dict[str, Any]) -> None:
        self._stop()
        if getattr(self._registry.unwrapped(entry).module(), "training", True):
            return
        evaluations = self._evaluations.setdefault(entry, _Evaluations())
        evaluations.num_passes += 1
        if evaluations.drew_at is not None or evaluations.num_passes > NUM_FIRST_PASSES:
            return
        if self._has_drawn_since(random_state) and self._is_all_in_eval_mode(entry):
            evaluations.drew_at = self._clock.step

    def on_gap(self) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._entry is None:
            return
        self._entry = self._state_before_call = None
        if sys.getprofile() is self._profile:
            sys.setprofile(None)

    def _is_all_in_eval_mode(self, entry: ModuleEntry) -> bool:
        """A dropout that is put back into train mode is meant, as for Monte Carlo estimates."""
        module = self._registry.unwrapped(entry).module()
        return module is not None and not any(inner.training for inner in nn.Module.modules(module))

    def _has_drawn_since(self, before: dict[str, Any]) -> bool:
        now = self._recorder.reader.random_state()
        with compat.unobserved():
            return any(name in now and not torch.equal(state, now[name]) for name, state in before.items())

    @compat.never_compiled
    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        self._num_events += 1
        if self._num_events > MAX_EVENTS:
            self._stop()
        elif event in ("c_call", "c_return") and function.__name__ in _FUNCTIONS:
            try:
                self._on_dropout(frame, function.__name__, has_returned=event == "c_return")
            except Exception as error:
                self._stop()
                self._recorder.diagnostics.fail("dropout in eval mode", error)

    def _on_dropout(self, frame: FrameType, function: str, *, has_returned: bool) -> None:
        if not has_returned:
            self._state_before_call = self._recorder.reader.random_state()
            return
        entry = self._entry
        if entry is None or self._state_before_call is None or not self._has_drawn_since(self._state_before_call):
            return
        self._stop()
        source = self._source(self._recorder.stacks.number(frame))
        where = self._module_of(frame, entry)
        self._observations.report("dropout in eval mode", where, self._first_step, source=source, function=function)

    def _module_of(self, frame: FrameType, entry: ModuleEntry) -> str:
        """The first module whose `forward` is the innermost on the stack. A frame's variables must be left alone."""
        names: dict[Any, str] = {}
        for member in reversed(list((entry.model or entry).members.values())):
            module = member.module()
            if module is not None and not isinstance(module, compat.Dropout):
                names[getattr(type(module).forward, "__code__", None)] = member.site.name
        found = (names.get(outer.f_code) for outer in reversed(stacks.walk(frame)))
        return next(filter(None, found), entry.site.name)
