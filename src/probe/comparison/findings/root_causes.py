"""Explains a difference that nothing before it explains: where it begins, what has caused it, and what to try."""

import math
import re
from dataclasses import dataclass, field

from probe.analysis.finding import Finding
from probe.analysis.ingest.rank_updates import Row
from probe.comparison.findings import wording
from probe.comparison.findings.evidence import CauseEvidence, DifferenceEvidence
from probe.comparison.findings.settings import SettingChange
from probe.comparison.numerics import kinds
from probe.comparison.numerics.kinds import PairResult
from probe.comparison.pairing.operators import OperatorOrigin
from probe.comparison.pairing.pairs import StepPairing
from probe.comparison.pairing.step_tensors import StepTensors
from probe.comparison.tensor import FORWARD_ROLES, WEIGHT_ROLES, TensorKey, TensorPair
from probe.utils import formatting

# The values of `evidence["cause"]`, besides the kinds of difference.
DATA = "data"
WEIGHTS = "weights"
HYPERPARAMETERS = "hyperparameters"
RANDOM_STATE = "random state"
PARTIAL_SUM = "partial sum"
MISSING_GRADIENT = "missing"

MAX_CONSEQUENCES_NAMED = 20
MAX_PARAMETERS_NAMED = 200
MAX_CONSUMERS_NAMED = 3
# This share of the gradients counts as all of them.
NEARLY_ALL = 0.9

_ADVICE = {
    DATA: "give both runs the same batches in the same order: check the loader's seed, and the sampler",
    WEIGHTS: "load one checkpoint into both, or seed them alike; check which slice each rank loads",
    RANDOM_STATE: "seed both alike, or turn dropout off: across devices and layouts the draws always differ",
    PARTIAL_SUM: "all-reduce it before it is used",
    MISSING_GRADIENT: "look for a detach, a no_grad or a frozen parameter in one run",
    HYPERPARAMETERS: "set them alike, and step both schedulers equally often",
    kinds.FACTOR: "look for a sum where the other run has a mean, or for a scale that is applied once more or less",
    kinds.ORDER: "look for a wrong offset, transpose, reshape or order of shards",
    kinds.SHAPE: "check sizes, padding and how it is split; if these are two different things, map them with names",
    kinds.NON_FINITE: "run probe check on the run that has them, to find where they first appeared",
    kinds.VALUES: 'record both again with level="op" and task="tensor" to see the operator and the elements',
    kinds.CHECKSUM: "dump both again with statistics, to see how far apart they are",
}
_RANDOM_OPERATOR = re.compile(r"dropout|bernoulli|rand|normal|uniform|multinomial|exponential", re.IGNORECASE)
# What the code around a module computes, and hands to it: what to call it, and where that code runs.
_FROM_CALLER = {"input": ("the input", "before"), "grad_output": ("the gradient of the output", "after")}


@dataclass(kw_only=True)
class RootCause:
    """A difference that nothing before it explains. It gathers its consequences, and then becomes a finding."""

    cause: str
    step: int
    # Where it stands among its step's results. What differs from there on is a consequence.
    index: int
    # The first tensor that differs, unless the cause is no tensor.
    key: TensorKey | None = None
    ranks: list[int]
    where: str
    source: str | None
    details: list[str | None]
    evidence: CauseEvidence
    first_consequences: list[str] = field(default_factory=list)
    num_consequences: int = 0

    def add_consequence(self, pair: TensorPair) -> None:
        self.num_consequences += 1
        if len(self.first_consequences) < MAX_CONSEQUENCES_NAMED:
            self.first_consequences.append(f"{pair.key.role} of {pair.run.name}")

    def finding(self) -> Finding:
        place = formatting.place(self.where, formatting.line(self.source))
        evidence: DifferenceEvidence = {
            "cause": self.cause,
            **self.evidence,
            "num_consequences": self.num_consequences,
            "first_consequences": self.first_consequences,
        }
        return Finding.create(
            "difference",
            "error",
            f"difference at step {self.step} on {formatting.ranks(self.ranks)} in {place}",
            details=[*self.details, self._describe_consequences()],
            advice=_ADVICE[self.cause],
            step=self.step,
            ranks=self.ranks,
            where=self.where,
            source=self.source,
            evidence=evidence,
        )

    def _describe_consequences(self) -> str | None:
        if self.num_consequences == 0:
            return None
        if self.num_consequences == 1:
            return "1 later tensor differs as a consequence"
        return f"{self.num_consequences:,} later tensors differ as a consequence"


def from_hyperparameters(run: StepTensors, step: int, index: int, changes: list[SettingChange]) -> RootCause:
    """The optimizers were given other options."""
    updates: list[Row] = []
    for rank_tensors in run.ranks.values():
        updates += rank_tensors.calls_of_kind("update", "skip")
    update = updates[0]
    names = [change.name for change in changes]
    return RootCause(
        cause=HYPERPARAMETERS,
        step=step,
        index=index,
        ranks=list(run.ranks),
        where=f"{update['name']} ({formatting.some(names)})",
        source=run.first_rank.step.source(update["seq"]),
        details=list(map(str, changes)),
        evidence={"hyperparameters": [change.evidence() for change in changes]},
    )


def from_missing_gradients(run: StepTensors, step: int, index: int, names: list[str], missing_in: str) -> RootCause:
    """These parameters have no gradient in `missing_in`, which is "run" or "reference"."""
    parameters = formatting.count(len(names), "parameter")
    return RootCause(
        cause=MISSING_GRADIENT,
        step=step,
        index=index,
        ranks=list(run.ranks),
        where=formatting.some(names),
        source=None,
        details=[f"{parameters} got no gradient in the {missing_in}, but did in the other"],
        evidence={"parameters": names[:MAX_PARAMETERS_NAMED]},
    )


def from_tensor(
    pairing: StepPairing, step: int, results: list[PairResult], index: int, operator: OperatorOrigin | None
) -> RootCause:
    """The pair of `results[index]` differs. `operator` is where that begins, if operators were recorded."""
    partial_index = _find_unreduced_sum(pairing, results, index)
    if partial_index is not None:
        return _from_partial_sum(pairing, step, results, index, partial_index)

    result = results[index]
    pair = result.pair
    rank_step = pairing.run.ranks[pair.run.rank].step
    where = _location(pairing, results, index)
    subject = _subject(pair, where)
    source = rank_step.source(pair.run.call)
    cause, notes = _diagnose(pairing, results, result, operator)
    if pair.key.role == "grad" and _all_gradients_share_factor(results, result):
        where = "all gradients"
        subject = "every gradient"

    details: list[str | None] = [f"{subject} {wording.describe_difference(result, pairing)}", *notes]
    if operator is not None:
        where = f"{operator.call['name']} ({where})"
        source = rank_step.source(operator.call["seq"]) or source
        if not operator.is_in_reference:
            details.append(f"the reference does not run {operator.call['name']} there")
    if cause not in (DATA, WEIGHTS):
        details.append(wording.describe_limit(result))

    evidence = CauseEvidence(difference=result.difference, name=pair.run.name, role=pair.key.role, slot=pair.run.slot)
    if result.distance is not None:
        evidence["distance"] = result.distance.elementwise
        evidence["factor"] = result.distance.factor
    return RootCause(
        cause=cause,
        step=step,
        index=index,
        key=pair.key,
        ranks=_ranks_that_differ(results, pair.key),
        where=where,
        source=source,
        details=details,
        evidence=evidence,
    )


def _from_partial_sum(
    pairing: StepPairing, step: int, results: list[PairResult], index: int, partial_index: int
) -> RootCause:
    differing = results[index].pair
    partial = results[partial_index].pair
    subject = wording.ROLE_SUBJECTS[partial.key.role]
    details: list[str | None] = [
        f"{subject} is a partial sum: those of {formatting.ranks(partial.ranks)} add up to the reference's"
    ]
    if partial is not differing:
        details.append(f"no collective adds them up before {differing.run.name} uses it")
    return RootCause(
        cause=PARTIAL_SUM,
        step=step,
        index=index,
        key=differing.key,
        ranks=partial.ranks,
        where=_location(pairing, results, partial_index),
        source=pairing.run.ranks[partial.run.rank].step.source(partial.run.call),
        details=details,
        evidence={"name": partial.run.name, "role": partial.key.role, "slot": partial.run.slot},
    )


def _find_unreduced_sum(pairing: StepPairing, results: list[PairResult], index: int) -> int | None:
    """The index of the first partial sum before the difference that no collective has added up since."""
    differing = results[index].pair
    is_forward = differing.key.role in FORWARD_ROLES
    seq_by_rank: dict[int, int] = {}
    for record in differing.run.records:
        seq_by_rank.setdefault(record.rank, record.seq)

    for partial_index, result in enumerate(results[: index + 1]):
        tensor = result.pair.run
        if tensor.joined_as != "inferred sum" or (result.pair.key.role in FORWARD_ROLES) != is_forward:
            continue
        if result.distance is None or not result.limits.allow(result.distance):
            continue
        used_at = seq_by_rank.get(tensor.rank, differing.run.seq)
        reductions = pairing.run.ranks[tensor.rank].step.reductions
        if not any(tensor.seq < seq < used_at for seq in reductions):
            return partial_index
    return None


def _diagnose(
    pairing: StepPairing, results: list[PairResult], result: PairResult, operator: OperatorOrigin | None
) -> tuple[str, list[str]]:
    """The cause, and lines that say more about it."""
    pair = result.pair
    if pair.key.role in WEIGHT_ROLES:
        return WEIGHTS, _describe_weights(results, pair)
    if pairing.is_data(pair):
        return DATA, ["the two runs were given different data"]
    if pair.key.role in FORWARD_ROLES:
        note = _describe_randomness(pairing, result, operator)
        if note:
            return RANDOM_STATE, [note]
    return result.difference, []


def _location(pairing: StepPairing, results: list[PairResult], index: int) -> str:
    """The code that has computed the tensor."""
    pair = results[index].pair
    role = pair.key.role
    if role == "grad_input":
        return " or ".join(_consumers(results, index)[:MAX_CONSUMERS_NAMED])
    if role in _FROM_CALLER and not pairing.is_data(pair):
        _, before_or_after = _FROM_CALLER[role]
        caller = pairing.caller_of(pair)
        callee = pair.run.name.removeprefix(f"{caller}.")
        return f"{caller or 'the training code'}, {before_or_after} {callee}"
    if role == "loss":
        return "the loss"
    return pair.run.name


def _subject(pair: TensorPair, where: str) -> str:
    """What to call the tensor under a headline that names `where`."""
    role = pair.key.role
    subject = wording.ROLE_SUBJECTS[role]
    if role in _FROM_CALLER and where != pair.run.name:
        noun, _ = _FROM_CALLER[role]
        subject = f"{noun} of {pair.run.name}"
    if pair.run.slot.isidentifier():
        subject += f" {pair.run.slot!r}"
    return subject


def _consumers(results: list[PairResult], index: int) -> list[str]:
    """The innermost modules that take a tensor, in forward's order. It has one gradient, from all of them."""
    gradient = results[index].pair.run.records[0]
    names = []
    for result in results[index:]:
        if result.pair.key.role != "grad_input":
            continue
        record = result.pair.run.records[0]
        if (record.hash, record.norm) == (gradient.hash, gradient.norm) and record.name not in names:
            names.append(record.name)
    innermost = []
    for name in reversed(names):
        if not any(other.startswith(f"{name}.") for other in names):
            innermost.append(name)
    return innermost


def _ranks_that_differ(results: list[PairResult], key: TensorKey) -> list[int]:
    ranks: set[int] = set()
    for result in results:
        if result.pair.key == key and result.differs:
            ranks.update(result.pair.ranks)
    return sorted(ranks)


def _describe_weights(results: list[PairResult], pair: TensorPair) -> list[str]:
    weights = set()
    differing = set()
    for result in results:
        if result.pair.key.role in WEIGHT_ROLES:
            weights.add(result.pair.key)
            if result.differs:
                differing.add(result.pair.key)
    notes = [f"{len(differing):,} of {len(weights):,} weights differ as the step begins"]

    shards = pair.run.parts
    value_ranges = {(shard.min, shard.max) for shard in shards}
    if len(shards) > 1 and len(value_ranges) == 1 and shards[0].min != shards[0].max:
        notes.append(f"{formatting.verb(pair.ranks, 'holds', 'hold')} the same shard")
    return notes


def _describe_randomness(pairing: StepPairing, result: PairResult, operator: OperatorOrigin | None) -> str | None:
    """None unless random numbers explain the difference."""
    if result.difference in (kinds.SHAPE, kinds.NON_FINITE, kinds.FACTOR, kinds.ORDER):
        return None
    run_states = _random_states(pairing.run)
    reference_states = _random_states(pairing.reference)
    if run_states and not reference_states:
        return "only the run draws random numbers in its model"
    if reference_states and not run_states:
        return "only the reference draws random numbers in its model"
    if run_states and (run_states != reference_states or not pairing.is_rank_by_rank):
        return "the model draws random numbers, and the two runs don't draw from the same state"

    if operator is not None:
        name = operator.call["name"]
    else:
        tensor = result.pair.run
        name = pairing.run.readers[tensor.rank].module_class(tensor.name)
    if _RANDOM_OPERATOR.search(name):
        return "it draws random numbers, and draws others than the reference"
    return None


def _random_states(step: StepTensors) -> set[tuple[int, str, int | None]]:
    """The rank, name and hash of each generator that the model has drawn from."""
    states = set()
    for rank_tensors in step.ranks.values():
        for state in rank_tensors.with_role("random_state"):
            states.add((state.rank, state.slot, state.hash))
    return states


def _all_gradients_share_factor(results: list[PairResult], first: PairResult) -> bool:
    """Whether nearly all gradients that have a limit are off by the factor that the first one is."""
    if first.difference != kinds.FACTOR or first.distance is None or not first.distance.factor:
        return False
    margin = max(first.distance.scale / 4, first.limits.scale)
    num_gradients = 0
    num_alike = 0
    for result in results:
        if result.pair.key.role == "grad" and result.limits.elementwise < math.inf:
            num_gradients += 1
            factor = result.distance and result.distance.factor
            if factor and abs(factor / first.distance.factor - 1) <= margin:
                num_alike += 1
    return num_gradients > 1 and num_alike >= NEARLY_ALL * num_gradients
