"""Notices gradients that are clipped while they still carry the loss scale."""

import math
import weakref
from typing import Any, NamedTuple

from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Observer, Update

# A limit that is not this far below the scale may have been multiplied by it.
MIN_SCALE_OVER_LIMIT = 32
MAX_LOOKS = 4


class _Clip(NamedTuple):
    name: str
    limit: float
    stack: int


class ScaledClipObserver(Observer):
    """It knows the scaler from the update before, so it can tell from the second step on."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._scaler: weakref.ref[Any] | None = None
        self._clip: _Clip | None = None
        self._num_looks = 0

    def on_clip(self, name: str, limit: Any, stack: int) -> None:
        scaler = self._scaler and self._scaler()
        if scaler is None or not isinstance(limit, int | float) or not math.isfinite(limit):
            return
        if not compat.has_unscaled(scaler):
            self._clip = _Clip(name, limit, stack)

    def before_update(self, update: Update) -> None:
        clip = self._clip
        self._clip = None
        scale = getattr(update.scaler, "_scale", None)
        if scale is None:
            return
        self._scaler = weakref.ref(update.scaler)
        if clip is None or self._num_looks >= MAX_LOOKS:
            return
        self._num_looks += 1
        reading = self._observations.read(scale)
        step = self._clock.step

        def judge() -> None:
            statistics = reading.statistics
            if statistics and statistics.max > max(1, MIN_SCALE_OVER_LIMIT * clip.limit):
                source = self._source(clip.stack)
                self._observations.report(
                    "clipped while scaled", clip.name, step, source=source, limit=clip.limit, scale=statistics.max
                )

        self._observations.when_read([reading], judge)

    def on_gap(self) -> None:
        self._clip = None
