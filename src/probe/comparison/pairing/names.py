"""Gives the run's modules and parameters the names that they have in the reference.

The user's rules come first. What they leave open is inferred from parameters whose initial values are equal.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from probe.comparison.pairing.name_rules import NameRules
from probe.comparison.pairing.readers import RankStep, RankSteps
from probe.comparison.tensor import RecordedTensor

# A pipeline stage may get its input through an attribute, and not as an argument of its outermost module. So this many
# of its first module inputs are searched for what another rank has sent.
NUM_INPUTS_SEARCHED = 16
# What other frameworks call a layer's own tensors, and what torch calls them.
SYNONYMS = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}

Rename = Callable[[str], str]
_ParametersByRank = dict[int, list[RecordedTensor]]


class RankRenamer:
    """When called, maps a name on one rank to the name that both runs share."""

    def __init__(self, rules: Rename) -> None:
        self._rules = rules
        # Inferred: the other run's name for a model, a module or a parameter.
        self._prefixes: dict[str, str] = {}
        self._stage_suffix = ""
        self._cache: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._cache:
            renamed = self._replace_prefix(self._rules(name))
            model, dot, inner = renamed.partition(".")
            path, last_dot, last = inner.rpartition(".")
            self._cache[name] = model + self._stage_suffix + dot + path + last_dot + SYNONYMS.get(last, last)
        return self._cache[name]

    def infer(self, parameters: list[RecordedTensor], others: dict[str, RecordedTensor], *, is_stage: bool) -> None:
        """Learn names from the other run's parameters, `others`, where exactly one of them has the same value."""
        others_by_value: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in others.items():
            others_by_value[_value_key(tensor)].append(name)
        value_counts = Counter(map(_value_key, parameters))
        by_name = {self._rules(tensor.name): tensor for tensor in parameters}
        self._match_models(by_name, others)

        candidates: dict[str, set[str]] = defaultdict(set)
        for name, tensor in by_name.items():
            value = _value_key(tensor)
            is_constant = tensor.min == tensor.max
            if len(others_by_value[value]) != 1 or value_counts[value] != 1 or is_constant:
                continue
            other_name = others_by_value[value][0]
            # A pipeline stage may number its layers from 0, so there a name that both have proves nothing.
            may_be_renumbered = is_stage and _without_numbers(name) == _without_numbers(other_name)
            if self(tensor.name) not in others or may_be_renumbered:
                for old, new in _implied_renames(name, other_name):
                    candidates[old].add(new)
        for old, new_names in candidates.items():
            if len(new_names) == 1:
                self._prefixes[old] = new_names.pop()
        self._cache.clear()

    def mark_stage(self, stage: int) -> None:
        """Keep this rank's names apart from those of an earlier pipeline stage that has the same ones."""
        self._stage_suffix = f"@{stage}"
        self._cache.clear()

    def _replace_prefix(self, name: str) -> str:
        """The longest known prefix is replaced."""
        parts = name.split(".")
        for end in range(len(parts), 0, -1):
            prefix = ".".join(parts[:end])
            if prefix in self._prefixes:
                return ".".join([self._prefixes[prefix], *parts[end:]])
        return name

    def _match_models(self, names: Iterable[str], other_names: Iterable[str]) -> None:
        """Models whose classes have other names are matched by the parameters that they have in common."""
        models = _group_by_model(names)
        other_models = _group_by_model(other_names)
        unclaimed = [model for model in other_models if model not in models]
        for model, parameters in models.items():
            if model in other_models or not unclaimed:
                continue
            best = max(unclaimed, key=lambda other: len(parameters & other_models[other]))
            self._prefixes[model] = best
            unclaimed.remove(best)
        self._cache.clear()


class NameMatcher:
    """The renamers of both runs, by rank. Names are the reference's, except that its pipeline stages take the run's."""

    def __init__(self, rules: NameRules) -> None:
        self._rules = rules
        self.run: dict[int, RankRenamer] = {}
        self.reference: dict[int, RankRenamer] = {}

    def update(self, run: RankSteps, reference: RankSteps) -> None:
        """Infer the names from this step, if it has a rank that has no renamer yet."""
        if run.keys() <= self.run.keys() and reference.keys() <= self.reference.keys():
            return
        run_parameters = {rank: _initial_parameters(step) for rank, step in run.items()}
        reference_parameters = {rank: _initial_parameters(step) for rank, step in reference.items()}
        self.run = {rank: RankRenamer(self._rules) for rank in run}
        self.reference = {rank: RankRenamer(str) for rank in reference}
        _infer_names(self.reference, reference_parameters, _renamed(self.run, run_parameters), only_stages=True)
        _infer_names(self.run, run_parameters, _renamed(self.reference, reference_parameters), only_stages=False)
        _mark_stages(self.run, run_parameters, run)
        _mark_stages(self.reference, reference_parameters, reference)


def _initial_parameters(step: RankStep) -> list[RecordedTensor]:
    """The first record of each parameter."""
    by_name = {}
    for tensor in reversed(step.tensors):
        if tensor.role in ("initial", "parameter"):
            by_name[tensor.name] = tensor
    return list(reversed(by_name.values()))


def _renamed(renamers: dict[int, RankRenamer], parameters: _ParametersByRank) -> dict[int, dict[str, RecordedTensor]]:
    """Each rank's parameters, by their shared names."""
    renamed = {}
    for rank, tensors in parameters.items():
        rename = renamers[rank]
        renamed[rank] = {rename(tensor.name): tensor for tensor in tensors}
    return renamed


def _infer_names(
    renamers: dict[int, RankRenamer],
    parameters: _ParametersByRank,
    others_by_rank: dict[int, dict[str, RecordedTensor]],
    *,
    only_stages: bool,
) -> None:
    others: dict[str, RecordedTensor] = {}
    for tensors_by_name in others_by_rank.values():
        others |= tensors_by_name
    fewest_on_other_rank = min(map(len, others_by_rank.values()))
    for rank, tensors in parameters.items():
        is_stage = len(parameters) > 1 and len(tensors) < fewest_on_other_rank
        if is_stage or not only_stages:
            renamers[rank].infer(tensors, others, is_stage=is_stage)


def _mark_stages(renamers: dict[int, RankRenamer], parameters: _ParametersByRank, steps: RankSteps) -> None:
    """Mark each pipeline stage that shares most of its names with an earlier one."""
    previous_stage = _previous_stages(steps)
    names = {rank: set(by_name) for rank, by_name in _renamed(renamers, parameters).items()}
    for rank in previous_stage:
        earlier = [previous_stage[rank]]
        # The bound ends a cycle.
        while earlier[-1] in previous_stage and len(earlier) <= len(steps):
            earlier.append(previous_stage[earlier[-1]])
        if any(2 * len(names[rank] & names[other]) > len(names[rank]) for other in earlier):
            renamers[rank].mark_stage(len(earlier))


def _previous_stages(steps: RankSteps) -> dict[int, int]:
    """A rank whose first modules take what another rank has sent is the stage after that one."""
    sender_by_hash: dict[int | None, int] = {}
    for rank, step in steps.items():
        for tensor in step.tensors:
            if tensor.name == "send" and tensor.kind == "collective":
                sender_by_hash[tensor.hash] = rank
    previous_stage = {}
    for rank, step in steps.items():
        for input_hash in _first_input_hashes(step):
            sender = sender_by_hash.get(input_hash, rank)
            if sender != rank:
                previous_stage[rank] = sender
    return previous_stage


def _first_input_hashes(step: RankStep) -> set[int | None]:
    """Constant tensors are left out, since any two ranks may have them."""
    inputs = (tensor for tensor in step.tensors if tensor.kind == "module" and tensor.role == "input")
    return {tensor.hash for tensor in itertools.islice(inputs, NUM_INPUTS_SEARCHED) if tensor.min != tensor.max}


def _group_by_model(names: Iterable[str]) -> dict[str, set[str]]:
    models: dict[str, set[str]] = defaultdict(set)
    for name in names:
        model, _, inner = name.partition(".")
        models[model].add(inner)
    return models


def _value_key(tensor: RecordedTensor) -> Hashable:
    if tensor.hash is None:
        return tensor.numel, (tensor.min, tensor.max)
    return tensor.numel, tensor.hash


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name.partition(".")[2])


def _implied_renames(old: str, new: str) -> list[tuple[str, str]]:
    """If two parameters are the same, so are their modules, and the enclosing modules that hold those alike."""
    old_parts = old.split(".")
    new_parts = new.split(".")
    renames = [(old, new)]
    while len(old_parts) > 1 and len(new_parts) > 1:
        is_parameter = len(renames) == 1
        is_held_alike = old_parts[-1] == new_parts[-1] or len(old_parts) == len(new_parts)
        if not is_parameter and not is_held_alike:
            break
        del old_parts[-1], new_parts[-1]
        renames.append((".".join(old_parts), ".".join(new_parts)))
    return renames
