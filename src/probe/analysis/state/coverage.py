"""Which signals a step took, where no row of `coverage` says so."""

import functools
from typing import Any

from probe.analysis.ingest.parameter_hashes import PARAMETER, UPDATED
from probe.analysis.ingest.step_summary import StepSummary
from probe.storage.signals import SIGNALS

_TAKEN_AT_THE_UPDATE = ("weights", "gradients", "optimizer_state", "buffers")


def infer_signals(config: dict[str, Any], ended_by: str | None, summary: StepSummary) -> frozenset[str]:
    """For a step that has records, and is of format version 1, imported, or cut short."""
    seqs = summary.parameters.seqs
    has_unread_update = ended_by in ("update", "skip") and not (seqs[:, [PARAMETER, UPDATED]] >= 0).any()
    return _signals(str(config.get("level", "module")), str(config.get("direction")), has_unread_update)


@functools.lru_cache(64)
def _signals(level: str, direction: str, has_unread_update: bool) -> frozenset[str]:
    signals: set[str] = set(SIGNALS)
    if level != "op":
        signals.discard("operators")
    if level in ("step", "auto"):
        signals.discard("modules")
    if level == "auto":
        signals -= {"optimizer_state", "buffers", "collective_values"}
    if direction == "forward":
        signals.discard("activation_gradients")
    if direction == "backward":
        signals.discard("activations")
    if has_unread_update:
        signals.difference_update(_TAKEN_AT_THE_UPDATE)
    return frozenset(signals)
