"""The check for ranks that work on one batch together, and draw different dropout masks on a tensor that they share."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.silent import parallelism
from probe.checks.silent.warning import warning

# It takes the records of every module, which level `auto` has in its first step.
NUM_STEPS = 2
MAX_RECORDS = 20_000
FIX = "seed the generator alike on ranks that share a batch, and apart only for dropout on sharded tensors"


class MasksEvidence(TypedDict):
    """Of the kind `masks_differ`."""

    module: str


class Masks(Check):
    """Where replicas have diverged over it, their finding says so, and this one is left out."""

    signals = ("modules", "activations")

    def __init__(self) -> None:
        self._num_steps = 0
        self._found: Finding | None = None

    def update(self, step: GlobalStep) -> None:
        if self._num_steps >= NUM_STEPS or self._found or len(step.by_rank) < 2:
            return
        self._num_steps += any(own.summary.passes.trained for own in step.by_rank.values())
        ranks: list[int] = []
        module = None
        for numbers in parallelism.ranks_by_batch(step.by_rank).values():
            steps = [step.by_rank[number] for number in numbers]
            if draw_apart(steps) and (module := module or first_different_mask(steps)):
                ranks += numbers
        if module is not None:
            self._found = warning(
                "masks_differ",
                f"tensor-parallel ranks draw different dropout masks in {module}",
                seen="they give it bit-equal inputs, have different random states, and get different outputs",
                why="from there on each rank computes its shard of another network",
                fix=FIX,
                step=step.number,
                ranks=ranks,
                where=module,
                evidence=MasksEvidence(module=module),
            )

    def provisional(self) -> Iterator[Finding]:
        if self._found and not any(finding.evidence.get("cause") == "random state" for finding in self.world.findings):
            yield self._found


def draw_apart(steps: Sequence[RankStep]) -> bool:
    """Whether these ranks work on one batch together, with different random states."""
    batches = [step.summary.passes.batches for step in steps]
    if not all(batches) or len({batch[0].inputs for batch in batches}) > 1:
        return False
    states = {batch[0].random_state for batch in batches}
    if len(states) < 2 or 0 in states:
        return False
    others = {step.rank.number for step in steps[1:]}
    return any(not others.isdisjoint(group.members) for group in parallelism.groups_of(steps[0]).model_parallel)


def first_different_mask(steps: Sequence[RankStep]) -> str | None:
    """The first dropout module that two of the ranks give one input, and get different outputs from."""
    first = steps[0]
    other = next(step for step in steps if _random_state(step) != _random_state(first))
    own_calls = _dropout_calls(first)
    other_calls = _dropout_calls(other)
    for name, (given, result) in own_calls.items():
        other_given, other_result = other_calls.get(name, (None, None))
        if given and given == other_given and None not in (result, other_result) and result != other_result:
            return name
    return None


def _random_state(step: RankStep) -> int:
    return step.summary.passes.batches[0].random_state


def _dropout_calls(step: RankStep) -> dict[str, tuple[int | None, int | None]]:
    """By module, the hashes of the input and the output of its first call in the training."""
    names = [name for name, module in step.rank.modules.items() if "Drop" in module["type"].rpartition(".")[2]]
    start = step.summary.passes.batches[0].seq
    hashes: dict[str, dict[str, int]] = {}
    for record in itertools.islice(step.having("name", *names), MAX_RECORDS):
        if record.phase == "forward" and record.seq > start:
            hashes.setdefault(record.name, {}).setdefault(record.role, record.hash)
    return {name: (by_role.get("input"), by_role.get("output")) for name, by_role in hashes.items()}
