"""Decides which non-finite values are real damage. Most are not: masks, scratch space, a loss scaler's trials."""

import copy

from probe.analysis.state.rank_step import CUT, RankStep
from probe.analysis.state.records import Record, column
from probe.checks.nonfinite import imported
from probe.storage.schema import DUMPED

# The roles of tensors that outlive a step, and the signal that each belongs to.
_SIGNAL_OF_ROLE = {
    "initial": "weights",
    "parameter": "weights",
    "updated": "weights",
    "state": "optimizer_state",
    "buffer": "buffers",
}
_GRADIENT_ROLES = ("grad", "local_grad", "grad_input", "grad_output")
# Models are looked through in each of these first steps, and later only for a new non-finite name.
NUM_STEPS_SURVEYED = 2

# A name and a slot.
TensorKey = tuple[str, str]


class DamageDetector:
    """Of one rank. Some tensors hold infinities from the start, so only a growing number of them is damage."""

    def __init__(self) -> None:
        # Copies share these three, so they are replaced and never changed.
        self._known_names: frozenset[str] = frozenset()
        # Of each parameter, state and buffer that had any: its non-finite elements when last read, and its signal.
        self._counts: dict[TensorKey, int] = {}
        self._signals: dict[TensorKey, str] = {}

    def copy(self) -> "DamageDetector":
        """For a rank that has had the same tensors until now."""
        return copy.copy(self)

    def first_damage(self, step: RankStep) -> Record | None:
        """To be called for each step, in order."""
        grown = self._grown(step)
        if not step.nonfinite:
            return None
        if "parameter" in grown:
            return grown["parameter"]
        loss = next((record for record in step.nonfinite_as("loss") if not _is_scaled_too_far(record, step)), None)
        gradient = next((record for record in step.nonfinite_as("grad") if _was_applied(record, step)), None)
        has_trained_well = not loss and not gradient and step.backward_seq is not None
        found = list(filter(None, (*grown.values(), loss, gradient, _model_output(step, has_trained_well))))
        if found:
            return min(found, key=lambda record: record.seq)
        return imported.damage(step) if step.ended_by == DUMPED else None

    def _grown(self, step: RankStep) -> dict[str, Record]:
        """By role, the first stored tensor that has more non-finite elements than when it was last read."""
        records = step.nonfinite
        columns = [column(records, name) for name in ("role", "name", "slot", "num_bad")]
        stored = [row for row in zip(records, *columns, strict=True) if row[1] in _SIGNAL_OF_ROLE]
        first_seqs = self._find_new_tensors(step, {name for _, _, name, _, _ in stored})
        counts: dict[TensorKey, int] = {}
        signals: dict[TensorKey, str] = {}
        grown: dict[str, Record] = {}
        for record, role, name, slot, num_bad in stored:
            key = (name, slot)
            if role not in grown and num_bad > counts.get(key, self._counts.get(key, 0)):
                was_there_from_the_start = role not in ("updated", "state") and first_seqs.get(key) == record.seq
                if not was_there_from_the_start:
                    grown[role] = record
            counts[key] = num_bad
            signals[key] = _SIGNAL_OF_ROLE[role]
        kept = self._unhealed(step)
        self._counts = kept | counts
        self._signals = {key: self._signals[key] for key in kept} | signals
        return grown

    def _find_new_tensors(self, step: RankStep, nonfinite_names: set[str]) -> dict[TensorKey, int]:
        """The `seq` of the first record of each tensor whose name is new."""
        is_early = step.has_records and (not self._known_names or step.number < NUM_STEPS_SURVEYED)
        if not is_early and nonfinite_names <= self._known_names:
            return {}
        first_seqs: dict[TensorKey, int] = {}
        for record in step.having("role", *_SIGNAL_OF_ROLE):
            if record.name not in self._known_names:
                first_seqs.setdefault((record.name, record.slot), record.seq)
        self._known_names |= {name for name, _ in first_seqs}
        return first_seqs

    def _unhealed(self, step: RankStep) -> dict[TensorKey, int]:
        """A tensor with no non-finite record is finite again only if this step has read all tensors of its kind."""
        read = step.signals if self._counts and step.ended_by in ("update", "skip") else ()
        return {key: count for key, count in self._counts.items() if self._signals[key] not in read}


def unapplied_gradient(step: RankStep) -> Record | None:
    """A non-finite gradient that no update used."""
    if step.ended_by == DUMPED:
        return imported.gradient(step)
    if step.ended_by not in ("skip", "discard"):
        return None
    gradients = step.nonfinite_as(*_GRADIENT_ROLES)
    for record in gradients:
        if record.role == "grad":
            return record
    return gradients[-1] if gradients else None


def _was_applied(gradient: Record, step: RankStep) -> bool:
    call = step.call(gradient.call)
    return call is not None and call["kind"] == "update"


def _is_scaled_too_far(loss: Record, step: RankStep) -> bool:
    """A float16 loss times its scale can overflow by itself, and the scaler then backs off."""
    if loss.dtype != "float16" or loss.num_nan or step.ended_by not in ("skip", "discard"):
        return False
    for record in step.nonfinite:
        if record.seq < loss.seq and record.kind == "module" and not record.is_only_negative_infinity:
            return False
    return True


def _model_output(step: RankStep, has_trained_well: bool) -> Record | None:
    for record in step.nonfinite_as("output"):
        if _is_broken_model_output(record, step) and not (has_trained_well and _was_trained_on(record, step)):
            return record
    return None


def _is_broken_model_output(record: Record, step: RankStep) -> bool:
    is_broken = record.num_nan or (record.dtype == "float16" and not record.is_only_negative_infinity)
    if record.kind != "module" or record.phase != "forward" or not is_broken:
        return False
    call = step.call(record.call)
    parent = call and step.call(call["parent"])
    if parent and parent["kind"] == "module":
        return False
    if step.ended_by == DUMPED and "." not in record.name:  # a monitor's files name no parameter
        return True
    prefix = f"{record.name}."
    return any(module["parameters"] and f"{name}.".startswith(prefix) for name, module in step.rank.modules.items())


def _was_trained_on(output: Record, step: RankStep) -> bool:
    """Then a finite loss and finite gradients show that the non-finite part was left out."""
    if "activation_gradients" not in step.signals:  # nothing can show that it was not
        return True
    if step.ended_by == CUT and step.summary.loss_seq is not None:  # its gradient's record may be lost
        return True
    return any(record.role == "grad_output" for record in step.having("call", output.call))
