"""Tells from a rank's own non-finite records whether its step has gone wrong, while there is time to look closer."""

import sys
from collections.abc import Container
from typing import NamedTuple

from probe.storage.journal import frames
from probe.storage.journal.writer import Journal
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.policy import Policy

MAX_NOTED = 20_000
NUM_DETAILED_STEPS = 2

_APPLIED_GRADIENT_ROLES = ("grad", "total_norm")
_GRADIENT_ROLES = (*_APPLIED_GRADIENT_ROLES, "local_grad", "grad_input", "grad_output")
_UPDATE_ROLES = ("updated", "state")
_NOTED_ROLES = frozenset(("output", "loss", *_GRADIENT_ROLES, *_UPDATE_ROLES))


class NonFinite(NamedTuple):
    """A record that holds a NaN or an infinity."""

    seq: int
    call: int
    site: int
    role: str
    is_float16: bool
    has_nan: bool


class Trigger(NamedTuple):
    """What has gone wrong in a step."""

    # In order.
    records: list[NonFinite]
    has_bad_loss: bool
    has_bad_gradients: bool


class Triggers:
    """The writer shows it each non-finite record. Any thread may do that, since a device's records come late."""

    def __init__(self, journal: Journal, policy: Policy) -> None:
        # The step that is open has gone wrong, so all of its tensors are read.
        self.has_fired = False
        self._journal = journal
        self._policy = policy
        self._noted: list[NonFinite] = []

    def note(self, head: bytes, packed: bytes) -> None:
        """Take the two halves of a record."""
        if not self._policy.has_triggers or len(self._noted) >= MAX_NOTED:
            return
        seq, call, site, port, layout, *_ = frames.RECORD_HEAD.unpack(head)
        role = self._journal.ports.values_of(port)[0]
        if role not in _NOTED_ROLES:
            return
        statistics = Statistics.unpack(packed)
        is_float16 = self._journal.layouts.values_of(layout)[0] == "float16"
        may_be_mask = role == "output" and not statistics.num_nan and not statistics.num_pos_inf
        if not may_be_mask or is_float16:
            self._noted.append(NonFinite(seq, call, site, str(role), is_float16, statistics.num_nan > 0))

    @property
    def has_noted(self) -> bool:
        return bool(self._noted)

    @property
    def has_float16_gradient(self) -> bool:
        """Among those that are not finite."""
        return any(record.is_float16 and record.role in _GRADIENT_ROLES for record in self._noted)

    def has_broken_output(self, call: int) -> bool:
        """As far as is known. A device's records come only later."""
        return any(record.call == call and is_broken_output(record) for record in self._noted)

    def assess(
        self, *, is_applied: bool, is_scaled: bool, unused_calls: Container[int] = (), until_call: int = sys.maxsize
    ) -> Trigger | None:
        """Judge, and then forget, what has been noted of calls before `until_call`.

        Args:
            is_applied: an update is about to use the gradients, so the last word on them has been recorded.
            is_scaled: a loss scaler is at work, for which gradients that overflow are routine.
            unused_calls: the calls of models that no backward pass has followed. Only their outputs can tell.
        """
        if not self._noted:
            return None
        records = sorted(self._take(until_call))
        gradient_roles = _APPLIED_GRADIENT_ROLES if is_applied else _GRADIENT_ROLES
        has_bad_gradients = not is_scaled and any(record.role in gradient_roles for record in records)
        has_bad_loss = any(_is_bad_loss(record, is_scaled) for record in records)
        has_bad_output = any(is_broken_output(record) and record.call in unused_calls for record in records)
        if not (has_bad_gradients or has_bad_loss or has_bad_output):
            return None
        self.fire()
        return Trigger(records, has_bad_loss, has_bad_gradients)

    def spoilt_by_update(self, call: int) -> list[NonFinite]:
        """The results of this update that are already known not to be finite."""
        return [record for record in self._noted if record.call == call and record.role in _UPDATE_ROLES]

    def fire(self) -> None:
        self.has_fired = True
        self._policy.ask_for_detail(NUM_DETAILED_STEPS)

    def begin_step(self) -> None:
        self.has_fired = False

    def forget(self) -> None:
        self._noted.clear()

    def _take(self, until_call: int) -> list[NonFinite]:
        noted = self._noted[:]
        self._noted[: len(noted)] = [record for record in noted if record.call >= until_call]
        return [record for record in noted if record.call < until_call]


def is_broken_output(record: NonFinite) -> bool:
    return record.role == "output" and (record.has_nan or record.is_float16)


def _is_bad_loss(record: NonFinite, is_scaled: bool) -> bool:
    """A float16 loss times its scale can overflow by itself."""
    return record.role == "loss" and (record.has_nan or not (is_scaled and record.is_float16))
