"""Puts the first real difference into words: where it begins, what kind it is, and what to try."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from probe.analysis.finding import Finding
from probe.analysis.ingest.rank_updates import Row
from probe.comparison.findings.settings import Changed
from probe.comparison.numerics import kinds
from probe.comparison.numerics.kinds import Judged
from probe.comparison.pairing.pairs import Pairing
from probe.comparison.pairing.rank_tensors import FORWARD_ROLES, WEIGHT_ROLES
from probe.comparison.pairing.step_tensors import StepTensors
from probe.comparison.tensor import Pair, Tensor
from probe.utils import formatting

_ROLE_WORDS = {
    "input": "its input",
    "output": "its output",
    "value": "the saved value",
    "gradient": "the saved value's gradient",
    "loss": "the loss",
    "grad_input": "the gradient of its input",
    "grad_output": "the gradient of its output",
    "local_grad": "its gradient before the reduction",
    "grad": "its gradient",
    "total_norm": "the norm that the gradients are clipped by",
    "state": "its optimizer state",
    "updated": "its value after the update",
    "updated buffer": "its value after the step",
    "parameter": "its value",
    "buffer": "its value",
}
_ADVICE = {
    "data": "give both runs the same batches in the same order: check the loader's seed, and the sampler",
    "weights": "load one checkpoint into both, or seed them alike; check which slice each rank loads",
    "random state": "seed both alike, or turn dropout off: across devices and layouts the draws always differ",
    "partial sum": "all-reduce it before it is used",
    "missing": "look for a detach, a no_grad or a frozen parameter in one run",
    "hyperparameters": "set them alike, and step both schedulers equally often",
    kinds.FACTOR: "look for a sum where the other run has a mean, or for a scale that is applied once more or less",
    kinds.ORDER: "look for a wrong offset, transpose, reshape or order of shards",
    kinds.SHAPE: "check sizes, padding and how it is split; if these are two different things, map them with names",
    kinds.NON_FINITE: "run probe check on the run that has them, to find their birth",
    kinds.VALUES: 'record both again with level="op" and task="tensor" to see the operator and the elements',
}
_RANDOM_OPERATOR = re.compile(r"dropout|bernoulli|rand|normal|uniform|multinomial|exponential", re.IGNORECASE)
# This share of the gradients counts as all of them.
NEARLY_ALL = 0.9


@dataclass
class Suspect:
    """A difference that nothing before it explains."""

    cause: str
    step: int
    ranks: list[int]
    where: str
    source: str | None
    lines: list[str]
    evidence: dict[str, Any] = field(default_factory=dict)
    consequences: list[str] = field(default_factory=list)
    num_consequences: int = 0

    def finding(self) -> Finding:
        place = formatting.place(self.where, formatting.line(self.source))
        followed = formatting.count(self.num_consequences, "later tensor")
        message = formatting.lines(
            f"difference at step {self.step} on {formatting.ranks(self.ranks)} in {place}",
            *self.lines,
            f"{followed} differ{'s' * (self.num_consequences == 1)} as a consequence"
            if self.num_consequences
            else None,
            f"try: {_ADVICE[self.cause]}",
        )
        evidence = {"cause": self.cause, **self.evidence}
        evidence |= {"num_consequences": self.num_consequences, "first_consequences": self.consequences}
        return Finding("difference", "error", self.step, self.ranks, self.where, self.source, message, evidence)


class Scene(NamedTuple):
    """A step's judged pairs, and the index of the first that differs."""

    pairing: Pairing
    step: int
    judged: list[Judged]
    first: int


def of_tensor(scene: Scene, operator: tuple[Row, bool] | None) -> Suspect:
    pairing, bad = scene.pairing, scene.judged[scene.first]
    pair, role = bad.pair, bad.pair.key.role
    ranks = sorted(
        {rank for each in scene.judged if each.pair.key == pair.key and each.differs for rank in each.pair.ranks}
    )
    if partial := _unreduced(scene):
        return _of_partial_sum(scene, partial)
    where, subject = _place(scene), _ROLE_WORDS[role]
    source = pairing.run.ranks[pair.run.rank].step.source(pair.run.call)
    cause, notes = bad.difference, []
    if role in ("input", "grad_output") and where != pair.run.name:
        subject = f"{subject.replace('its ', 'the ')} of {pair.run.name}"
    subject += f" {pair.run.slot!r}" if pair.run.slot.isidentifier() else ""
    if role in WEIGHT_ROLES:
        cause, notes = "weights", _about_weights(scene)
    elif pairing.is_data(pair):
        cause, notes = "data", ["the two runs were given different data"]
    elif role in FORWARD_ROLES and (note := _about_randomness(scene, operator)):
        cause, notes = "random state", [note]
    elif role == "grad" and _is_common_factor(scene):
        where, subject = "all gradients", "every gradient"
    if operator is not None:
        call, is_in_both = operator
        where = f"{call['name']} ({where})"
        source = pairing.run.ranks[pair.run.rank].step.source(call["seq"]) or source
        notes += [] if is_in_both else [f"the reference does not run {call['name']} there"]
    lines = [f"{subject} {_how(bad, pairing)}", *notes, *_margin(bad, cause)]
    evidence: dict[str, Any] = {
        "difference": bad.difference,
        "name": pair.run.name,
        "role": role,
        "slot": pair.run.slot,
    }
    if bad.distance is not None:
        evidence |= {"distance": bad.distance.apart, "factor": bad.distance.factor}
    return Suspect(cause, scene.step, ranks, where, source, lines, evidence)


def of_hyperparameters(side: StepTensors, step: int, changes: list[Changed]) -> Suspect:
    call = next(call for keyed in side.ranks.values() for call, _ in keyed.arguments("update", "skip"))
    where = f"{call['name']} ({formatting.some([each.name for each in changes])})"
    evidence = {"hyperparameters": [each._asdict() for each in changes]}
    source = side.first.step.source(call["seq"])
    return Suspect("hyperparameters", step, list(side.ranks), where, source, list(map(str, changes)), evidence)


def of_missing_gradients(side: StepTensors, step: int, names: list[str], lacking: str) -> Suspect:
    line = f"{formatting.count(len(names), 'parameter')} got no gradient in the {lacking}, but did in the other"
    return Suspect("missing", step, list(side.ranks), formatting.some(names), None, [line], {"parameters": names[:200]})


def _place(scene: Scene) -> str:
    pair = scene.judged[scene.first].pair
    caller = scene.pairing.caller_of(pair)
    if pair.key.role == "grad_input":
        return " or ".join(_consumers(scene)[:3])
    if pair.key.role in ("input", "grad_output") and not scene.pairing.is_data(pair):
        side = "before" if pair.key.role == "input" else "after"
        return f"{caller or 'the training code'}, {side} {pair.run.name.removeprefix(f'{caller}.')}"
    return "the loss" if pair.key.role == "loss" else pair.run.name


def _consumers(scene: Scene) -> list[str]:
    """A tensor has one gradient, from all the modules that take it."""
    first = scene.judged[scene.first].pair.run.records[0]
    same = (each.pair.run.records[0] for each in scene.judged[scene.first :] if each.pair.key.role == "grad_input")
    names = dict.fromkeys(each.name for each in same if (each.hash, each.norm) == (first.hash, first.norm))
    return [name for name in names if not any(other.startswith(f"{name}.") for other in names)][::-1]


def _non_finite(tensor: Tensor) -> str:
    if tensor.is_summary:  # it tells only whether there are any
        return "NaN" if tensor.num_nan else "Inf" if tensor.num_inf else "only finite values"
    return f"{tensor.num_nan:,} NaN and {tensor.num_inf:,} Inf"


def _how(bad: Judged, pairing: Pairing) -> str:
    run, reference, distance = bad.pair.run, bad.pair.reference, bad.distance
    if bad.difference == kinds.SHAPE:
        return f"has {_size(run)} in the run, and {_size(reference)} in the reference"
    if bad.difference == kinds.NON_FINITE:
        return f"has {_non_finite(run)} in the run, and {_non_finite(reference)} in the reference"
    if bad.difference == kinds.CHECKSUM:
        return "has another checksum; the dumps have no statistics to tell whether that is more than rounding"
    if distance is None:
        return (
            f"masks {run.numel - run.num_zero:,} elements, and the reference's {reference.numel - reference.num_zero:,}"
        )
    if bad.difference == kinds.FACTOR and distance.factor is not None:
        if distance.factor == 0:
            return "is zero in the run, and not in the reference"
        factor = kinds.name_factor(distance.factor, max(bad.limits.scale, 1e-4), _known_factors(pairing))
        return f"is the reference's times {factor}"
    if bad.difference == kinds.ORDER:
        return "has the reference's values in another order"
    least = "" if distance.residual is not None else "at least "
    norms = f"norm {run.size:.6g} against {reference.size:.6g}"
    return f"is {least}{percent(distance.apart)} away from the reference's ({norms})"


def _margin(bad: Judged, cause: str) -> list[str]:
    if bad.distance is None or cause in ("data", "weights") or not bad.limits.inherited:
        return []
    is_scale = bad.distance.apart <= bad.limits.apart or bad.difference == kinds.FACTOR
    limit = (
        f"{percent(bad.limits.scale)} of scale"
        if is_scale and bad.limits.scale < math.inf
        else percent(bad.limits.apart)
    )
    return [f"all before it is within {percent(bad.limits.inherited)}, which explains at most {limit}"]


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%" if share >= 1e-4 else f"{share:.1e}"


def _size(tensor: Any) -> str:
    return f"{tensor.numel:,} elements over all ranks" if tensor.joined_as == "pool" else f"shape {tensor.shape}"


def _known_factors(pairing: Pairing) -> list[tuple[float, str]]:
    sides = (pairing.run, pairing.reference)
    sizes = {size for side in sides for rank in side.recorded.values() for size in rank.group_sizes}
    known = [(float(size), "the size of the group") for size in sorted(sizes) if size]
    known += [(float(len(side.trained_turns) or 1), "the number of microbatches") for side in sides]
    known += [(side.loss_scale, "the loss scale") for side in sides]
    return known + [(math.sqrt(size), "the root of the size of the group") for size in sorted(sizes) if size]


def _unreduced(scene: Scene) -> Pair | None:
    """The first of the partial sums before the difference that no collective has added up since."""
    bad = scene.judged[scene.first].pair
    for each in scene.judged[: scene.first + 1]:
        tensor = each.pair.run
        adds_up = tensor.joined_as == "terms" and each.distance and each.limits.excess(each.distance) <= 1
        if adds_up and (each.pair.key.role in FORWARD_ROLES) == (bad.key.role in FORWARD_ROLES):
            until = next((record.seq for record in bad.run.records if record.rank == tensor.rank), bad.run.seq)
            if not any(tensor.seq < seq < until for seq in scene.pairing.run.ranks[tensor.rank].step.reductions):
                return each.pair
    return None


def _of_partial_sum(scene: Scene, pair: Pair) -> Suspect:
    index = next(index for index, each in enumerate(scene.judged) if each.pair is pair)
    bad = scene.judged[scene.first].pair
    lines = [
        f"{_ROLE_WORDS[pair.key.role]} is a partial sum: those of {formatting.ranks(pair.ranks)} add up to the reference's"
    ]
    if bad is not pair:
        lines.append(f"no collective adds them up before {bad.run.name} uses it")
    source = scene.pairing.run.ranks[pair.run.rank].step.source(pair.run.call)
    evidence = {"name": pair.run.name, "role": pair.key.role, "slot": pair.run.slot}
    return Suspect("partial sum", scene.step, pair.ranks, _place(scene._replace(first=index)), source, lines, evidence)


def _about_weights(scene: Scene) -> list[str]:
    weights = [each for each in scene.judged if each.pair.key.role in WEIGHT_ROLES]
    differing = {each.pair.key for each in weights if each.differs}
    notes = [f"{len(differing):,} of {len({each.pair.key for each in weights}):,} weights differ as the step begins"]
    parts = scene.judged[scene.first].pair.run.parts
    if len(parts) > 1 and len({(each.min, each.max) for each in parts}) == 1 and parts[0].min != parts[0].max:
        notes.append(f"{formatting.verb(scene.judged[scene.first].pair.ranks, 'holds', 'hold')} the same shard")
    return notes


def _about_randomness(scene: Scene, operator: tuple[Row, bool] | None) -> str | None:
    pairing, bad = scene.pairing, scene.judged[scene.first]
    states = [
        {(each.rank, each.slot, each.hash) for keyed in side.ranks.values() for each in keyed.having("random_state")}
        for side in (pairing.run, pairing.reference)
    ]
    if bad.difference in (kinds.SHAPE, kinds.NON_FINITE, kinds.FACTOR, kinds.ORDER):
        return None
    if any(states) and not all(states):
        return f"only the {'run' if states[0] else 'reference'} draws random numbers in its model"
    if any(states) and (states[0] != states[1] or not pairing.is_rank_by_rank):
        return "the model draws random numbers, and the two runs don't draw from the same state"
    kind = pairing.run.recorded[bad.pair.run.rank].modules.get(bad.pair.run.name, {}).get("type") or ""
    is_random = _RANDOM_OPERATOR.search(operator[0]["name"] if operator else kind.rpartition(".")[2])
    return "it draws random numbers, and draws others than the reference" if is_random else None


def _is_common_factor(scene: Scene) -> bool:
    first = scene.judged[scene.first]
    if first.difference != kinds.FACTOR or first.distance is None or not first.distance.factor:
        return False
    gradients = [each for each in scene.judged if each.pair.key.role == "grad" and each.limits.apart < math.inf]
    margin = max(first.distance.scale / 4, first.limits.scale)
    factors = [
        each.distance.factor / first.distance.factor for each in gradients if each.distance and each.distance.factor
    ]
    return len(gradients) > 1 and sum(abs(each - 1) <= margin for each in factors) >= NEARLY_ALL * len(gradients)
