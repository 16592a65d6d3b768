"""Notices, before the update, that a step's loss or gradient norm has leapt."""

import math
from collections.abc import Hashable
from typing import Literal, NamedTuple

from probe.utils.spikes import NUM_REMEMBERED, usual_if_spike
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture

Metric = Literal["loss", "gradient_norm"]

# Higher than the monitors' own, since this is always on.
MIN_FACTORS: dict[Metric, float] = {"loss": 2.0, "gradient_norm": 10.0}
MAX_VALUES = 4096
MAX_HISTORIES = 64
# A target network that is loaded more often than this moves by small steps.
MIN_UPDATES_PER_TARGET = 8


class Leap(NamedTuple):
    """A spike, with the loss scale taken out."""

    metric: Metric
    value: float
    usual: float
    # Of the microbatch with the highest loss.
    backward_call: int


class SpikeTrigger:
    """Is given the statistics of a few scalars as they are recorded. On a device those arrive later."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on = is_on
        self._pending: list[tuple[str, int, bytes]] = []
        # The one that was used last comes last.
        self._histories: dict[tuple[Hashable, Metric], list[float]] = {}
        self._num_since_targets = 0

    def note(self, role: str, call: int, packed: bytes) -> None:
        """Of a record of the role `loss`, `total_norm` or `loss_scale`."""
        if self.is_on and len(self._pending) < MAX_VALUES:
            self._pending.append((role, call, packed))

    def forget(self) -> None:
        self._pending.clear()

    def restart(self, optimizer: Hashable) -> None:
        """A new training has taken the name of an earlier one."""
        for metric in MIN_FACTORS:
            self._histories.pop((optimizer, metric), None)

    def note_new_targets(self) -> None:
        """A frozen model has been loaded, as a target network is. The loss may then rightly have another level."""
        if self._num_since_targets >= MIN_UPDATES_PER_TARGET:
            self._histories.clear()
        self._num_since_targets = 0

    def assess(self, optimizer: Hashable) -> Leap | None:
        """Judge what has been noted since the last update. Each optimizer has a history of its own."""
        highest: dict[str, tuple[float, int]] = {}
        for role, call, packed in self._pending:
            result = packed.result if isinstance(packed, StatsFuture) else packed
            value = math.nan if result is None else Statistics.unpack(result).max
            if math.isfinite(value):
                highest[role] = max(highest.get(role, (value, call)), (value, call))
        self.forget()
        if "loss" not in highest:
            return None
        self._num_since_targets += 1
        loss, backward_call = highest["loss"]
        values: dict[Metric, float] = {"loss": loss / (highest.get("loss_scale", (1.0,))[0] or 1.0)}
        if "total_norm" in highest:
            values["gradient_norm"] = highest["total_norm"][0]
        leap = None
        for metric, value in values.items():
            history = self._histories.pop((optimizer, metric), [])
            # A factor means nothing for a loss that can be negative, such as a critic's or a policy's.
            usual = usual_if_spike(value, history, MIN_FACTORS[metric]) if min(history, default=0) >= 0 else None
            if usual is not None and leap is None:
                leap = Leap(metric, value, usual, backward_call)
            self._histories[optimizer, metric] = [*history[1 - NUM_REMEMBERED :], value]
            if len(self._histories) > MAX_HISTORIES:
                del self._histories[next(iter(self._histories))]
        return leap
