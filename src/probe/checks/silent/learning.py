"""The check for parameters that are trainable and run, and do not learn."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding
from probe.analysis.ingest.magnitudes import Magnitudes
from probe.analysis.ingest.parameter_hashes import GRAD, INITIAL, PARAMETER, UPDATED
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.silent import master_copies
from probe.checks.silent.called_modules import called_modules, in_idle_modules
from probe.checks.silent.parameter_table import Layout, ParameterTable
from probe.checks.silent.warning import warning
from probe.storage.events import Trainable
from probe.storage.schema import MASTER_SUFFIX
from probe.utils import formatting

# Some optimizers take turns, and some experts are rarely chosen.
MIN_STEPS_IDLE = 20
MIN_STEPS_AT_END = 3
# Of the size that its gradient has had, with both taken relative to the whole model's.
VANISHED_BELOW = 1e-6
# Of the model's largest gradient. That of a bias before a normalization is rounding alone.
NOISE_BELOW = 1e-3
MAX_PARAMETERS_LISTED = 200

Cause = Literal["no optimizer", "no gradient", "zero gradient", "vanished gradient", "no change"]
# What is seen, and what to try.
_WORDING: dict[Cause, tuple[str, str]] = {
    "no optimizer": (
        "is trainable and in no optimizer",
        "build the optimizer after the last change to the model, with all its parameters, or set requires_grad=False",
    ),
    "no gradient": (
        "runs and gets no gradient",
        "look for a detach or a no_grad, a reentrant checkpoint whose inputs need no gradient, "
        "and a zero_grad between backward and the update",
    ),
    "zero gradient": (
        "gets a gradient of zero",
        "look for dead activations, a zero gate or underflow behind it, and a zero_grad before the update; "
        "if it is meant to be frozen, set requires_grad=False, since weight decay moves it otherwise",
    ),
    "vanished gradient": ("has lost nearly all of its gradient", "look for saturated activations behind it"),
    "no change": (
        "has a gradient, and its update changes no bit",
        "check its learning rate, and keep float32 master weights: bfloat16 and float16 round small updates away",
    ),
}


class _State(enum.IntEnum):
    """Of a parameter in one step. The idle ones are named as their causes are."""

    UNKNOWN = 0
    LEARNS = 1
    NO_OPTIMIZER = 2
    NO_GRADIENT = 3
    ZERO_GRADIENT = 4
    VANISHED_GRADIENT = 5
    NO_CHANGE = 6


_CAUSES: dict[int, Cause] = dict(enumerate(_WORDING, _State.NO_OPTIMIZER))
_COLUMNS = [
    ("hash", np.uint64),
    ("has_hash", bool),
    ("has_learnt", bool),
    ("was_optimized", bool),
    ("state", np.int8),
    ("num_idle", np.int64),
    ("idle_since", np.int64),
    # A look at the records has shown that it runs, or that its gradient is more than noise.
    ("is_confirmed", bool),
    # Its master weight has moved further than rounding explains.
    ("is_left_behind", bool),
    # Of its gradient, relative to the model's largest.
    ("largest_share", np.float32),
]


class LearningEvidence(TypedDict):
    """Of the kinds `stalled` and `untrained`."""

    cause: Cause
    parameters: list[str]


class Learning(CohortCheck):
    """Finds the kinds `stalled` and `untrained`."""

    # A parameter without a record must be one that no optimizer has, and not one that went unread.
    signals = ("weights", "gradients")

    def __init__(self) -> None:
        self._table = ParameterTable(_COLUMNS)

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        self._table.copy_ranks(sources)

    def update(self, step: GlobalStep) -> None:
        for own in self.world.cohorts.representatives(step.by_rank).values():
            trainable = own.rank.latest(Trainable)
            if trainable and own.ended_by == "update" and not own.nonfinite_as("loss", "grad"):
                self._follow(own, trainable)

    def provisional(self) -> Iterator[Finding]:
        tables = {number: self._table.of_rank(number) for number in self._table.by_rank}
        is_followed = np.zeros(len(self._table.names), bool)
        is_idle = np.ones(len(self._table.names), bool)
        is_confirmed = np.zeros(len(self._table.names), bool)
        for table in tables.values():
            is_known = table["state"] != _State.UNKNOWN
            is_followed |= is_known
            is_idle &= ~is_known | self._is_idle(table)
            is_confirmed |= is_known & table["is_confirmed"]
        is_confirmed |= self._left_out_of_masters(tables)
        rows_by_cause: dict[tuple[Cause, bool], list[int]] = defaultdict(list)
        for row in np.flatnonzero(is_followed & is_idle & is_confirmed).tolist():
            first = next(table[row] for table in tables.values() if table[row]["state"] != _State.UNKNOWN)
            rows_by_cause[_CAUSES[first["state"]], bool(first["has_learnt"])].append(row)
        followed = [self._table.names[row] for row in np.flatnonzero(is_followed)]
        for (cause, has_learnt), rows in rows_by_cause.items():
            idle = {number: table[rows][table[rows]["state"] != _State.UNKNOWN] for number, table in tables.items()}
            idle = {number: table for number, table in idle.items() if len(table)}
            names = [self._table.names[row] for row in rows]
            yield self._describe(cause, has_learnt, names, idle, followed)

    def _left_out_of_masters(self, tables: dict[int, NDArray[np.void]]) -> NDArray[np.bool_]:
        """Those in no optimizer that have a master weight on no rank, while others have one."""
        is_left_out = np.zeros(len(self._table.names), bool)
        for table in tables.values():
            is_left_out |= table["state"] == _State.NO_OPTIMIZER
        if not is_left_out.any():
            return is_left_out
        masters = self._master_names()
        return is_left_out & [bool(masters) and name + MASTER_SUFFIX not in masters for name in self._table.names]

    def _master_names(self) -> set[str]:
        return {name for name in self._table.names if name.endswith(MASTER_SUFFIX)}

    def _is_idle(self, table: NDArray[np.void]) -> NDArray[np.bool_]:
        is_certain = ~table["has_learnt"] & np.isin(table["state"], (_State.NO_OPTIMIZER, _State.NO_GRADIENT))
        return table["num_idle"] >= np.where(is_certain & self.world.has_returned, MIN_STEPS_AT_END, MIN_STEPS_IDLE)

    def _follow(self, step: RankStep, trainable: Trainable) -> None:
        names, hashes, seqs = step.summary.parameters
        layout = self._table.layout(names, trainable)
        table = self._table.of_rank(step.rank.number)
        if step.magnitudes is None and _note_if_all_learn(step, layout, table):
            return
        own = table[layout.rows]
        is_updated = seqs[:, UPDATED] >= 0
        has_before = seqs[:, PARAMETER] >= 0
        is_first = ~own["has_hash"] & (seqs[:, INITIAL] >= 0)
        own["hash"][is_first] = hashes[is_first, INITIAL]
        is_new = ~own["has_hash"] & ~is_first & has_before
        own["hash"][is_new] = hashes[is_new, PARAMETER]
        is_read = is_updated | has_before
        after = np.where(is_updated, hashes[:, UPDATED], hashes[:, PARAMETER])
        has_moved = (after != own["hash"]) | ~(own["has_hash"] | is_first | is_new)

        states = _states(step, layout, own, has_moved)
        is_known = is_read & (states != _State.UNKNOWN)
        is_idle = is_known & (states != _State.LEARNS)
        begins = is_idle & (own["num_idle"] == 0)
        own["idle_since"][begins] = step.number
        own["is_confirmed"][begins] = False
        own["is_left_behind"][begins] = False
        own["num_idle"] = np.where(is_known, (own["num_idle"] + 1) * is_idle, own["num_idle"] * layout.is_trainable)
        own["state"] = np.where(is_known, states, own["state"] * layout.is_trainable)
        own["has_learnt"] |= is_known & ~is_idle
        own["was_optimized"] |= is_updated
        own["hash"][is_read] = after[is_read]
        own["has_hash"] |= is_read | is_first
        if is_idle.any():
            _confirm(step, trainable, layout, own, is_idle)
            _confirm_stale_copies(step, trainable, layout, own, is_idle, has_moved & is_read)
        table[layout.rows] = own

    def _describe(
        self, cause: Cause, has_learnt: bool, names: list[str], idle: dict[int, NDArray[np.void]], followed: list[str]
    ) -> Finding:
        module = formatting.common_module(*names)
        is_whole_module = {name for name in followed if f"{name}.".startswith(f"{module}.")} <= set(names)
        where = module if module and is_whole_module else formatting.some(names)
        symptom, fix = _WORDING[cause]
        seen = f"{names[0]} {symptom}"
        if len(names) > 1:
            seen += f", and so it is with {formatting.count(len(names) - 1, 'other')}"
        trainable = self.world.ranks[min(idle)].latest(Trainable)
        if cause == "no optimizer" and names[0] + MASTER_SUFFIX in self._table.names:
            seen = f"the master copy of {names[0]} is updated, and the weight itself stays stale"
            fix = "copy the master weights into the model after each update"
        elif cause == "no optimizer" and trainable and trainable.num_strays and not self._master_names():
            seen += f"; the optimizer holds {formatting.count(trainable.num_strays, 'tensor')} that the model has not"
            seen += ", so they were replaced, or are master copies that are never copied back"
        return warning(
            "stalled" if has_learnt else "untrained",
            f"{where} has stopped learning" if has_learnt else f"{where} never learns",
            seen=seen,
            why="a parameter that is trainable and runs is meant to move",
            fix=fix,
            step=min(int(table["idle_since"].min()) for table in idle.values()),
            ranks=self.world.cohorts.all_members(idle),
            where=where,
            evidence=LearningEvidence(cause=cause, parameters=names[:MAX_PARAMETERS_LISTED]),
        )


def _note_if_all_learn(step: RankStep, layout: Layout, table: NDArray[np.void]) -> bool:
    """A short path for the usual step, in which all have learnt before and move again."""
    _, hashes, seqs = step.summary.parameters
    rows = layout.rows[layout.is_trainable]
    after = hashes[layout.is_trainable, UPDATED]
    if table["num_idle"].any() or not table["has_learnt"][rows].all() or (after == table["hash"][rows]).any():
        return False
    if (seqs[layout.is_trainable, UPDATED] < 0).any():
        return False
    table["hash"][rows] = after
    return True


def _states(step: RankStep, layout: Layout, own: NDArray[np.void], has_moved: NDArray[np.bool_]) -> NDArray[np.int8]:
    """Later rules take the place of earlier ones. It also notes each gradient's largest share."""
    names, hashes, seqs = step.summary.parameters
    is_updated = seqs[:, UPDATED] >= 0
    has_gradient = seqs[:, GRAD] >= 0
    is_monitored = step.magnitudes is not None
    states = np.zeros(len(own), np.int8)

    # In float32, a model that has converged rightly stands still.
    is_telling = layout.is_low_precision | is_monitored | ~own["has_learnt"]
    states[is_updated & is_telling] = _State.NO_CHANGE
    states[has_moved] = _State.LEARNS
    is_zero = hashes[:, GRAD] == 0
    if step.magnitudes is not None:
        shares = _gradient_shares(step.magnitudes, names)
        states[is_updated & (shares > 0) & (shares < VANISHED_BELOW * own["largest_share"])] = _State.VANISHED_GRADIENT
        own["largest_share"] = np.maximum(shares, own["largest_share"])
        is_zero |= shares == 0
    is_zero &= is_updated & has_gradient
    states[is_zero] = np.where(~own["has_learnt"][is_zero] | is_monitored, _State.ZERO_GRADIENT, _State.UNKNOWN)

    # What moves with no gradient or optimizer is a moving average, or a copy of master weights.
    stands_still = ~has_moved & ~layout.is_in_eval_mode
    states[is_updated & ~has_gradient & ~has_moved] = _State.UNKNOWN
    states[is_updated & ~has_gradient & stands_still] = _State.NO_GRADIENT
    is_left_out = ~is_updated & layout.is_unoptimized & (own["was_optimized"] | ~own["has_learnt"])
    states[is_left_out & stands_still] = _State.NO_OPTIMIZER
    states[~layout.is_trainable | layout.is_at_zero_rate] = _State.UNKNOWN
    return states


def _gradient_shares(magnitudes: Magnitudes, names: tuple[str, ...]) -> NDArray[np.float64]:
    gradients = magnitudes.applied_gradients()
    largest = max(gradients.values(), default=0.0) or 1.0
    return np.array([gradients.get(name, 0.0) for name in names]) / largest


def _confirm_stale_copies(
    step: RankStep,
    trainable: Trainable,
    layout: Layout,
    own: NDArray[np.void],
    is_idle: NDArray[np.bool_],
    has_moved: NDArray[np.bool_],
) -> None:
    """A 16-bit copy rightly keeps its bits until its master weight has moved by half of its last place."""
    is_copy = layout.is_unoptimized & layout.is_low_precision
    may_be_rounded = is_idle & is_copy & (own["state"] == _State.NO_OPTIMIZER)
    if not trainable.num_strays or not may_be_rounded.any():
        return
    names, _, seqs = step.summary.parameters
    if not has_moved[is_copy].any():
        own["is_confirmed"][may_be_rounded] = has_moved[seqs[:, UPDATED] >= 0].any()
        return
    own["is_confirmed"][may_be_rounded] = False
    rows = np.flatnonzero(may_be_rounded & _is_due(own["num_idle"]))
    if len(rows):
        stale = master_copies.left_behind(step, {names[row] for row in rows})
        own["is_left_behind"][rows] = [names[row] in stale for row in rows]
    own["is_confirmed"] |= may_be_rounded & own["is_left_behind"]


def _is_due(num_idle: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For a look at the records."""
    return (num_idle >= MIN_STEPS_IDLE // 2) & (num_idle & (num_idle - 1) == 0)


def _confirm(
    step: RankStep, trainable: Trainable, layout: Layout, own: NDArray[np.void], is_idle: NDArray[np.bool_]
) -> None:
    """That may take the step's records, so it is done only at the start, and then ever more rarely."""
    # An expert that is not chosen has no gradient either.
    may_not_run = is_idle & ((own["state"] == _State.NO_GRADIENT) | (own["state"] == _State.ZERO_GRADIENT))
    may_be_noise = is_idle & (own["state"] == _State.NO_CHANGE) & ~layout.is_low_precision
    own["is_confirmed"] |= is_idle & ~may_not_run & ~may_be_noise
    count = own["num_idle"]
    is_due = _is_due(count)
    names = step.summary.parameters.names
    if (may_be_noise & is_due).any():
        sizes = {
            record.name: record.norm / math.sqrt(record.numel) for record in step.having("role", "grad") if record.norm
        }
        floor = NOISE_BELOW * max(sizes.values(), default=0)
        own["is_confirmed"][may_be_noise] = [sizes.get(names[row], 0) > floor for row in np.flatnonzero(may_be_noise)]
    if (may_not_run & (is_due | (~own["has_learnt"] & (count <= MIN_STEPS_AT_END)))).any():
        idle = [names[row] for row in np.flatnonzero(may_not_run)]
        running = in_idle_modules(set(idle), trainable.names, called_modules(step))
        # Without these signals, a module that has no record may have run all the same.
        if step.signals >= {"modules", "activations"}:
            own["is_confirmed"][may_not_run] = False
        own["is_confirmed"][may_not_run] |= np.array([name in running for name in idle])
