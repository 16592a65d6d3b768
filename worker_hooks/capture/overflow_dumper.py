"""Task `overflow`: saves the inputs and outputs of the calls in which a NaN or an infinity first appears."""

from collections.abc import Hashable

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.tensor_dumper import TensorDumper
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.kernels.statistics import Statistics, is_finite
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.writer import Writer, Written

_FINITE, _INFINITE, _NAN = range(3)


class OverflowDumper:
    """Each origin counts once, so that an expected infinity does not use up `max_overflows`."""

    def __init__(
        self, policy: Policy, writer: Writer, dumper: TensorDumper, diagnostics: Diagnostics, max_overflows: int
    ) -> None:
        self._policy = policy
        self._writer = writer
        self._dumper = dumper
        self._diagnostics = diagnostics
        self._max_overflows = max_overflows
        self._origins: set[Hashable] = set()
        self._last_origin_seq = -1

    def save_if_origin(self, call: Call, inputs: list[Written], outputs: list[Written]) -> None:
        """Save the call's tensors, if its outputs are worse than its inputs and no call inside it is to blame."""
        severity = _severity(outputs)
        origin = (call.site.number, call.stack, call.phase, severity)
        if severity <= _severity(inputs) or origin in self._origins or self._last_origin_seq > call.seq:
            return
        self._origins.add(origin)
        self._last_origin_seq = call.seq
        for written in (*inputs, *outputs):
            if self._is_as_recorded(written):
                self._dumper.save(written.seq, written.tensor)
        if len(self._origins) >= self._max_overflows:
            self._policy.stop_saving_overflows()
            message = f"no more overflows are saved: max_overflows={len(self._origins)} is reached"
            self._diagnostics.warn("births", message)

    def _is_as_recorded(self, written: Written) -> bool:
        """An input that the call has overwritten is not what its record describes."""
        meta, recorded = written.stats
        if meta.unread:
            return False
        _, present = self._writer.read(written.tensor)
        return Statistics.unpack(present).hash == Statistics.unpack(recorded).hash


def _severity(tensors: list[Written]) -> int:
    severity = _FINITE
    for written in tensors:
        packed = written.stats[1]
        if is_finite(packed):
            continue
        if Statistics.unpack(packed).num_nan:
            return _NAN
        severity = _INFINITE
    return severity
