"""Differences in what the two runs were told: hyperparameters, versions and configuration."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from probe.comparison.pairing.readers import RecordedWorld
from probe.comparison.pairing.step_tensors import StepTensors

# These choose an implementation, or only remember a value.
_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "differentiable", "initial_lr", "error_if_nonfinite", "name")
MAX_VALUES_SHOWN = 4
# A learning rate that is a tensor is a float32.
_DIGITS = 6


class Changed(NamedTuple):
    name: str
    run: str
    reference: str

    def __str__(self) -> str:
        return f"{self.name} is {self.run} in the run, and {self.reference} in the reference"


def hyperparameters(run: StepTensors, reference: StepTensors) -> list[Changed]:
    """Parameter groups may be formed differently, so it is the sets of values that are compared."""
    own, others = _hyperparameters(run), _hyperparameters(reference)
    if "the optimizer" not in own or "the optimizer" not in others:
        return []
    for found in (own, others):
        found.setdefault("clipping", {"off"})
    return [
        Changed(name, _shown(own[name]), _shown(others[name]))
        for name in own
        if name in others and own[name] != others[name] and name != "the optimizer"
    ] + _other_optimizer(own, others)


def _other_optimizer(own: dict[str, set[str]], others: dict[str, set[str]]) -> list[Changed]:
    """A fused or sharded optimizer has another class and the same arithmetic. One that takes other options has not."""
    kinds = [{name for name in ("betas", "momentum", "alpha", "rho") if name in each} for each in (own, others)]
    if kinds[0] == kinds[1] or own["the optimizer"] == others["the optimizer"]:
        return []
    return [Changed("the optimizer", _shown(own["the optimizer"]), _shown(others["the optimizer"]))]


def _hyperparameters(side: StepTensors) -> dict[str, set[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for keyed in side.ranks.values():
        tensors = {(each.call, each.slot): each.max for each in keyed.having("hyperparameter")}
        for call, groups in keyed.arguments("update", "skip"):
            for index, group in enumerate(groups or ()):
                found["the optimizer"].add(call["name"].removesuffix(".step"))
                for name, value in group.items():
                    if name not in _WITHOUT_EFFECT and value is not None:
                        found[name].add(_text(tensors.get((call["seq"], f"{index}.{name}"), value)))
        for call, given in keyed.arguments("clip"):
            if call["name"] != "total_norm":
                limit = [*given["args"][1:], *given.get("kwargs", {}).values(), None][0]
                found["clipping"].add(f"{call['name']} at {_text(limit)}")
    if not any(float(each) for each in found.get("weight_decay", ()) if each[:1].isdigit()):
        found.pop("decoupled_weight_decay", None)
    return dict(found)


def configuration(run: RecordedWorld, reference: RecordedWorld) -> list[Changed]:
    own, others = _configuration(run), _configuration(reference)
    return [
        Changed(name, _shown(own.get(name, {"absent"})), _shown(others.get(name, {"absent"})))
        for name in dict.fromkeys([*own, *others])
        if own.get(name) != others.get(name) and (run.is_dump == reference.is_dump or name in own.keys() & others)
    ]


def _configuration(world: RecordedWorld) -> dict[str, set[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for rank in world.ranks.values():
        manifest = rank.stored.manifest
        entries: list[dict[str, Any]] = [
            {"the number of ranks": manifest.world_size},
            manifest.versions,
            *rank.settings,
        ]
        # `shards` only tells how to compare two layouts.
        entries.append({f"the option {name}": value for name, value in manifest.config.items() if name != "shards"})
        for name, value in (item for entry in entries for item in entry.items()):
            found[name].add("off" if value is None else _text(value))
    return dict(found)


def _text(value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.{_DIGITS}g}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _shown(values: set[str]) -> str:
    return " or ".join(sorted(values)[:MAX_VALUES_SHOWN]) + " or others" * (len(values) > MAX_VALUES_SHOWN)
