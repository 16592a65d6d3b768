"""Why a set of replicas diverged, and which ranks are to blame."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from probe.analysis.alignment.voting import group_by_value, minority, unless_all
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank_step import RankStep
from probe.checks.replicas.snapshots import Snapshot, compared_hashes, has_owners, is_in_no_optimizer
from probe.checks.silent import masks
from probe.checks.silent.parallelism import pipelines_of
from probe.utils import formatting

CauseKind = Literal[
    "start",
    "outside",
    "unrecorded",
    "skip",
    "loss scale",
    "hyperparameter",
    "random state",
    "gradient",
    "optimizer",
    "outside or optimizer",
]
# A cause earlier in this list brings on the later ones, in other parameters of the same step.
CAUSE_ORDER: tuple[CauseKind, ...] = get_args(CauseKind)
MAX_VALUES_SHOWN = 4
WORKING_COPIES_DIFFER = "the weights that the forward pass uses differ, and no optimizer updates them itself"
WORKING_COPIES_ADVICE = (
    "copy the master weights into the model after each update, on every rank, and look for other code that writes them"
)
_LABELS = {"lr": "learning rate"}

T = TypeVar("T")

# By rank. A representative's is there for each rank that it stands for.
Snapshots = dict[int, Snapshot]
Steps = Mapping[int, RankStep]


class RootCause(NamedTuple):
    """The first thing that differed between the ranks."""

    kind: CauseKind
    explanation: str
    advice: str
    # The ranks that the cause itself points to, for when the versions have no majority.
    suspects: tuple[int, ...] = ()
    # For the finding's `where`.
    detail: str | None = None


@dataclass
class DivergedSet:
    """One set of replicas, in the step in which they were first seen to differ."""

    snapshots: list[Snapshot]
    # Why they count as replicas.
    basis: str
    cause: RootCause

    @cached_property
    def versions(self) -> list[list[int]]:
        """The ranks that hold the same bits."""
        return group_by_value(self._hashes)

    @cached_property
    def culprits(self) -> list[int]:
        hashes = self._hashes
        return minority(hashes) or unless_all(list(self.cause.suspects), hashes) or sorted(hashes)

    @property
    def ranks(self) -> set[int]:
        return set(self._hashes)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(snapshot.copy.name for snapshot in self.snapshots))

    @property
    def of_culprit(self) -> Snapshot:
        return next(snapshot for snapshot in self.snapshots if self.culprits[0] in snapshot.ranks)

    @property
    def step(self) -> int:
        snapshot = self.of_culprit
        return snapshot.copy.first.step if self.cause.kind == "start" else snapshot.step.number

    @property
    def _hashes(self) -> dict[int, int | None]:
        hashes = dict(zip(self.snapshots, compared_hashes(self.snapshots), strict=True))
        return per_rank(self.snapshots, hashes.__getitem__)


def per_rank(snapshots: Iterable[Snapshot], value_of: Callable[[Snapshot], T]) -> dict[int, T]:
    """A representative's value holds for all that it stands for."""
    values: dict[int, T] = {}
    for snapshot in dict.fromkeys(snapshots):
        values |= dict.fromkeys(snapshot.ranks, value_of(snapshot))
    return values


def update_call(snapshot: Snapshot) -> Row | None:
    record = snapshot.record("updated", "parameter")
    return snapshot.step.call(record.call) if record else None


def find_root_cause(snapshots: list[Snapshot], everyone: Steps, *, was_equal: bool) -> RootCause:
    """Goes through what an update depends on, in the order in which it comes about."""
    by_rank = per_rank(snapshots, lambda snapshot: snapshot)
    if was_equal and has_owners(snapshots):
        return RootCause(
            "outside",
            "only some of the ranks update it, and the others did not get their result before this step",
            "send the updated weights from their owner to all ranks after each update",
            tuple(number for number, snapshot in by_rank.items() if not snapshot.copy.is_trained),
        )
    if len({snapshot.before for snapshot in snapshots} - {None}) > 1:
        return _before_update(snapshots, by_rank, was_equal)
    if cause := _skip(by_rank) or _loss_scale(by_rank, everyone) or _hyperparameter(by_rank, everyone):
        return cause
    if len({snapshot.grad for snapshot in snapshots}) > 1:
        return _random_state(by_rank) or _gradient(by_rank)
    if any(snapshot.before is None for snapshot in snapshots):
        return RootCause(
            "unrecorded",
            "it was not hashed in the step before, so they may have diverged in any step since it last was",
            'record the steps before at level "step"',
        )
    if any(snapshot.seq("parameter") is None for snapshot in snapshots):
        return RootCause(
            "outside or optimizer",
            "gradients and hyperparameters were equal, and so were the weights after the update before; "
            "either something wrote to it since, or the optimizer's state differs",
            "look for code that writes weights on some ranks only, restore the optimizer's state on every rank, "
            "and then test that rank's memory",
        )
    return RootCause(
        "optimizer",
        "weights, gradients and hyperparameters were equal, so the optimizer's state or its arithmetic differs",
        "restore the optimizer's state on every rank, and seed any randomness in it alike",
    )


def _before_update(snapshots: list[Snapshot], by_rank: Snapshots, was_equal: bool) -> RootCause:
    rank = snapshots[0].step.rank
    firsts = [snapshot.copy.first for snapshot in snapshots]
    changed = tuple(number for number, own in by_rank.items() if own.previous not in (None, own.before))
    if not was_equal and len({first.hash for first in firsts}) > 1:
        if min(first.step for first in firsts) == rank.first_step:
            advice = "seed every rank alike before building the model, or broadcast the weights from one rank"
            return RootCause("start", "they were different from the start", advice)
    elif not any(snapshot.copy.is_trained for snapshot in snapshots) and all(map(is_in_no_optimizer, snapshots)):
        return RootCause("outside", WORKING_COPIES_DIFFER, WORKING_COPIES_ADVICE)
    elif changed:
        return RootCause(
            "outside",
            f"{formatting.ranks(changed)} changed it outside the optimizer, between two updates",
            "look for code that writes weights on some ranks only; if there is none, test that rank's memory",
            changed,
        )
    if was_equal and rank.manifest.imported_from:
        return RootCause(
            "unrecorded",
            "they were equal in the step before, so they diverged in an update since; the dump does not have it",
            "record the job with probe, which sees gradients and updates",
        )
    return RootCause(
        "unrecorded",
        "they already differed before this step's update; the steps before were not recorded or not compared",
        "record the earlier steps too",
    )


def _skip(by_rank: Snapshots) -> RootCause | None:
    skipped = tuple(number for number, snapshot in by_rank.items() if snapshot.updated is None)
    if not skipped:
        return None
    explanation = f"{formatting.ranks(skipped)} skipped the update"
    if by_rank[skipped[0]].step.ended_by == "skip":
        explanation += ", as its loss scaler decided"
    explanation += ", and the others applied it"
    return RootCause(
        "skip", explanation, "decide on skipping together: all-reduce the flag that it depends on", skipped
    )


def _loss_scale(by_rank: Snapshots, everyone: Steps) -> RootCause | None:
    scales = {number: snapshot.step.loss_scale for number, snapshot in by_rank.items()}
    if len(set(scales.values())) == 1:
        return None
    return RootCause(
        "loss scale",
        f"the loss scale differs: {_listed(scales)}",
        "keep one scale on all ranks: all-reduce the overflow flag, and restore the scaler everywhere",
        _outvoted(by_rank, {number: own.loss_scale for number, own in everyone.items()}),
        "loss scale",
    )


def _hyperparameter(by_rank: Snapshots, everyone: Steps) -> RootCause | None:
    settings = per_rank(by_rank.values(), lambda own: _hyperparameters(own.step, update_call(own)))
    first = next(iter(settings.values()))
    if all(of_rank == first for of_rank in settings.values()):
        return None
    have_same_groups = len(set(map(len, settings.values()))) == 1
    for key in dict.fromkeys(key for of_rank in settings.values() for key in of_rank):
        values = {number: of_rank.get(key) for number, of_rank in settings.items()}
        if len(set(values.values())) == 1 or (None in values.values() and not have_same_groups):
            continue
        group, name = key
        label = _LABELS.get(name, name)
        of_step = cache(lambda own: _hyperparameters(own, own.first_call("update")))
        in_world = {number: of_step(own).get(key) for number, own in everyone.items()}
        return RootCause(
            "hyperparameter",
            f"the {label} differs: {_listed(values)}",
            "compute it from values that all ranks share, and step the scheduler on every rank",
            _outvoted(by_rank, in_world),
            f"{label}, param_groups[{group}][{name!r}]",
        )
    return None


def _random_state(by_rank: Snapshots) -> RootCause | None:
    snapshots = dict.fromkeys(by_rank.values())
    steps = [snapshot.step for snapshot in snapshots]
    if not masks.draw_apart(steps):
        return None
    # The stages of a pipeline run other layers, and rightly draw other numbers.
    pipelines = pipelines_of({own.rank.number: own for own in steps})
    if len({pipelines.get(own.rank.number, own.rank.number) for own in steps}) < len(steps):
        return None
    module = masks.first_different_mask(steps)
    explanation = "the ranks work on one batch together, and drew different random numbers"
    if module is not None:
        return RootCause("random state", f"{explanation}: the dropout masks of {module}", masks.FIX, detail=module)
    local = set(map(_local_gradient, snapshots))
    if len(local) == 1 and None not in local:
        return None
    advice = f"{masks.FIX}; if each rank has only a part of this gradient, as in sequence parallelism, all-reduce it"
    return RootCause("random state", f"{explanation}, such as dropout masks, and their gradients differ", advice)


def _gradient(by_rank: Snapshots) -> RootCause:
    local = per_rank(by_rank.values(), _local_gradient)
    if None not in local.values() and len(set(local.values())) == 1:
        return RootCause(
            "gradient",
            "backward gave every rank the same gradient, but it was then changed differently, as clipping would",
            "apply the same clipping and scaling to this gradient on every rank",
        )
    unreduced = [number for number, own in by_rank.items() if own.grad is not None and own.grad == local[number]]
    if unreduced:
        return RootCause(
            "gradient",
            f"{formatting.ranks(unreduced)} applied a local gradient that no all_reduce had synchronised",
            "call the DDP wrapper and not its .module, leave no_sync before the last backward, or all-reduce it",
        )
    advice = "all-reduce this gradient, and treat it alike on every rank afterwards"
    return RootCause("gradient", "the applied gradients differ", advice)


def _outvoted(by_rank: Snapshots, values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """Those of the set that differ from most of the world, which may decide where the set alone can't."""
    return tuple(number for number in minority(values) if number in by_rank)


def _local_gradient(snapshot: Snapshot) -> int | None:
    for record in snapshot.step.having("name", snapshot.copy.name, newest_first=True):
        if record.role == "local_grad":
            return record.hash
    return None


def _hyperparameters(step: RankStep, call: Row | None) -> dict[tuple[int, str], Any]:
    """By parameter group and name. Those that are tensors have a record, and the others are in the arguments."""
    if call is None or not call["arguments"]:
        return {}
    records = step.having("role", "hyperparameter")
    tensors = {record.slot: record.max for record in records if record.call == call["seq"]}
    found = {}
    for index, group in enumerate(json.loads(call["arguments"])):
        for name, value in group.items():
            found[index, name] = tensors.get(f"{index}.{name}", json.dumps(value))
    return found


def _listed(values: Mapping[int, Hashable]) -> str:
    groups = group_by_value(values)[:MAX_VALUES_SHOWN]
    return "; ".join(f"{values[ranks[0]]} on {formatting.ranks(ranks)}" for ranks in groups)
