"""Gives the run's modules and parameters the names that they have in the reference."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

from probe.comparison.pairing.readers import RankStep
from probe.comparison.tensor import Tensor
from probe.utils.errors import OptionError

MAX_RULES = 10_000
# A stage may get its input through an attribute, and not as an argument of its outermost module.
FIRST_INPUTS = 16
# What frameworks call a layer's own tensors.
SYNONYMS = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
Rename = Callable[[str], str]
Steps = dict[int, RankStep]


class NameMap:
    """The user's rules. Each replaces whole parts of a name, anywhere in it, and `*` stands for one part."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        if len(rules) > MAX_RULES:
            raise OptionError(f"names has {len(rules):,} rules, and the limit is {MAX_RULES:,}. Join them with *.")
        self._rules = sorted((_rule(*rule) for rule in rules.items()), key=lambda rule: -len(rule[0]))
        self.unused = {".".join(old) for old, _ in self._rules}

    def __call__(self, name: str) -> str:
        parts, renamed = name.split("."), []
        while parts:
            rule = next((rule for rule in self._rules if _starts_with(parts, rule[0])), None)
            if rule is None:
                renamed.append(parts.pop(0))
                continue
            old, new = rule
            self.unused.discard(".".join(old))
            kept = iter([part for part, pattern in zip(parts, old, strict=False) if pattern == "*"])
            renamed += [next(kept) if part == "*" else part for part in new]
            del parts[: len(old)]
        return ".".join(renamed)


def _rule(old: object, new: object) -> tuple[list[str], list[str]]:
    example = 'as in {"blocks.*.ffn": "layers.*.mlp"}'
    if not isinstance(old, str) or not isinstance(new, str) or not old.strip():
        raise OptionError(f"names must map a name in the run to one in the reference, {example}. {old!r:.80} doesn't.")
    olds, news = old.strip().split("."), new.strip().split(".") if new.strip() else []
    if "" in olds + news or any("*" in part and part != "*" for part in olds + news):
        raise OptionError(f"names can't map {old!r:.80} to {new!r:.80}. Give whole parts of names, {example}.")
    if news.count("*") > olds.count("*"):
        raise OptionError(f"names can't map {old!r:.80} to {new!r:.80}, which has more *. Write it {example}.")
    return olds, news


def _starts_with(parts: list[str], pattern: list[str]) -> bool:
    return len(parts) >= len(pattern) and all(want in ("*", part) for part, want in zip(parts, pattern, strict=False))


class Renaming:
    """Of one rank, towards the other run. What the user's rules leave open is learnt from equal weights."""

    def __init__(self, rules: Rename) -> None:
        self._rules = rules
        self._prefixes: dict[str, str] = {}
        self._known: dict[str, str] = {}
        self._stage = ""

    def __call__(self, name: str) -> str:
        if name not in self._known:
            parts = self._rules(name).split(".")
            splits = ((".".join(parts[:end]), parts[end:]) for end in range(len(parts), 0, -1))
            found = (".".join([self._prefixes[head], *rest]) for head, rest in splits if head in self._prefixes)
            model, dot, inner = next(found, ".".join(parts)).partition(".")
            path, last_dot, last = inner.rpartition(".")
            self._known[name] = model + self._stage + dot + path + last_dot + SYNONYMS.get(last, last)
        return self._known[name]

    def learn(self, own: list[Tensor], others: dict[str, Tensor], *, is_stage: bool) -> None:
        """A pipeline stage may number its layers from 0, so there a name that both have proves nothing."""
        by_value: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in others.items():
            by_value[_value(tensor)].append(name)
        names = {self._rules(tensor.name): tensor for tensor in own}
        self._pair_models(list(names), list(others))
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        is_unique = Counter(map(_value, own))
        for name, tensor in names.items():
            twins, value = by_value[_value(tensor)], _value(tensor)
            if len(twins) != 1 or is_unique[value] != 1 or tensor.min == tensor.max:
                continue
            if self(tensor.name) not in others or (is_stage and _without_numbers(name) == _without_numbers(twins[0])):
                for old, new in _implied(name, twins[0]):
                    votes[old][new] += 1
        self._prefixes |= {old: next(iter(found)) for old, found in votes.items() if len(found) == 1}
        self._known.clear()

    def set_apart(self, stage: int) -> None:
        """From an earlier stage that has the same names."""
        self._stage = f"@{stage}"
        self._known.clear()

    def _pair_models(self, own: list[str], others: list[str]) -> None:
        """Models whose classes have other names are paired by the parameters that they have in common."""
        mine, theirs = _by_model(own), _by_model(others)
        free = [model for model in theirs if model not in mine]
        for model, inner in mine.items():
            if model not in theirs and free:
                self._prefixes[model] = best = max(free, key=lambda other: len(inner & theirs[other]))
                free.remove(best)
        self._known.clear()


class Namer:
    """The renamings of both runs' ranks. Names are the reference's, except that its own stages take the run's."""

    def __init__(self, rules: NameMap) -> None:
        self._rules = rules
        self._run: dict[int, Renaming] = {}
        self._reference: dict[int, Renaming] = {}

    def renamings(self, run: Steps, reference: Steps) -> tuple[dict[int, Renaming], dict[int, Renaming]]:
        if run.keys() - self._run.keys() or reference.keys() - self._reference.keys():
            own, others = ({rank: _parameters(step) for rank, step in steps.items()} for steps in (run, reference))
            self._run = {rank: Renaming(self._rules) for rank in run}
            self._reference = {rank: Renaming(str) for rank in reference}
            _learn(self._reference, others, _named(self._run, own), only_stages=True)
            _learn(self._run, own, _named(self._reference, others), only_stages=False)
            _set_stages_apart(self._run, own, run)
            _set_stages_apart(self._reference, others, reference)
        return self._run, self._reference


def _parameters(step: RankStep) -> list[Tensor]:
    found = {each.name: each for each in reversed(step.tensors) if each.role in ("initial", "parameter")}
    return list(found.values())[::-1]


def _named(renamings: dict[int, Renaming], parameters: dict[int, list[Tensor]]) -> list[dict[str, Tensor]]:
    return [{renamings[rank](each.name): each for each in own} for rank, own in parameters.items()]


def _learn(
    renamings: dict[int, Renaming], own: dict[int, list[Tensor]], others: list[dict[str, Tensor]], *, only_stages: bool
) -> None:
    theirs = {name: each for of_rank in others for name, each in of_rank.items()}
    for rank, parameters in own.items():
        is_stage = len(own) > 1 and len(parameters) < min(map(len, others))
        if is_stage or not only_stages:
            renamings[rank].learn(parameters, theirs, is_stage=is_stage)


def _set_stages_apart(renamings: dict[int, Renaming], parameters: dict[int, list[Tensor]], steps: Steps) -> None:
    """A rank whose first module takes what another rank has sent is the stage after that one."""
    sent: dict[int | None, int] = {}
    taken: dict[int, set[int | None]] = {}
    for rank, step in steps.items():
        sent |= {each.hash: rank for each in step.tensors if each.name == "send" and each.kind == "collective"}
        inputs = (each for each in step.tensors if each.kind == "module" and each.role == "input")
        taken[rank] = {each.hash for each in itertools.islice(inputs, FIRST_INPUTS) if each.min != each.max}
    before = {rank: sent[each] for rank, hashes in taken.items() for each in hashes if sent.get(each, rank) != rank}
    names = {rank: {renamings[rank](each.name) for each in own} for rank, own in parameters.items()}
    for rank in before:
        earlier = [before[rank]]
        while earlier[-1] in before and len(earlier) <= len(steps):
            earlier.append(before[earlier[-1]])
        if any(2 * len(names[rank] & names[other]) > len(names[rank]) for other in earlier):
            renamings[rank].set_apart(len(earlier))


def _by_model(names: list[str]) -> dict[str, set[str]]:
    models: dict[str, set[str]] = defaultdict(set)
    for model, _, inner in (name.partition(".") for name in names):
        models[model].add(inner)
    return models


def _value(tensor: Tensor) -> Hashable:
    return tensor.numel, tensor.hash if tensor.hash is not None else (tensor.min, tensor.max)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name.partition(".")[2])


def _implied(old: str, new: str) -> list[tuple[str, str]]:
    """That two parameters are one says the same of their modules, and of each enclosing pair that holds them alike."""
    olds, news = old.split("."), new.split(".")
    pairs = [(old, new)]
    while len(olds) > 1 and len(news) > 1 and (len(pairs) == 1 or olds[-1] == news[-1] or len(olds) == len(news)):
        del olds[-1], news[-1]
        pairs.append((".".join(olds), ".".join(news)))
    return pairs
