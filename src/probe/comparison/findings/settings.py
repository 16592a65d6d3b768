"""Finds differences in what the two runs were told: hyperparameters, versions and configuration."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from probe.comparison.findings.evidence import SettingChangeEvidence
from probe.comparison.pairing.rank_tensors import RankTensors, call_arguments
from probe.comparison.pairing.readers import RunReader
from probe.comparison.pairing.step_tensors import StepTensors

MAX_VALUES_SHOWN = 4
CLIPPING = "clipping"
_OPTIMIZER = "the optimizer"
# These choose an implementation, or only remember a value.
_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "differentiable", "initial_lr", "error_if_nonfinite", "name")
# Which of these an optimizer takes tells its algorithm.
_ALGORITHM_OPTIONS = {"betas", "momentum", "alpha", "rho"}
# A learning rate that is a tensor is a float32.
_DIGITS = 6

# For each setting, the values that it has on any rank or in any parameter group, as text.
_Settings = dict[str, set[str]]


class SettingChange(NamedTuple):
    """A setting that differs, and its values in the two runs as text."""

    name: str
    run: str
    reference: str

    def __str__(self) -> str:
        return f"{self.name} is {self.run} in the run, and {self.reference} in the reference"

    def evidence(self) -> SettingChangeEvidence:
        return SettingChangeEvidence(name=self.name, run=self.run, reference=self.reference)


def changed_hyperparameters(run: StepTensors, reference: StepTensors) -> list[SettingChange]:
    """Parameter groups may be formed differently, so it is the sets of values that are compared."""
    run_settings = _hyperparameters(run)
    reference_settings = _hyperparameters(reference)
    if _OPTIMIZER not in run_settings or _OPTIMIZER not in reference_settings:
        return []
    changes = []
    for name, values in run_settings.items():
        if name != _OPTIMIZER and name in reference_settings and values != reference_settings[name]:
            changes.append(_change(name, run_settings, reference_settings))
    # A fused or sharded optimizer has another class and the same arithmetic. One that takes other options has not.
    has_other_options = _ALGORITHM_OPTIONS & run_settings.keys() != _ALGORITHM_OPTIONS & reference_settings.keys()
    if has_other_options and run_settings[_OPTIMIZER] != reference_settings[_OPTIMIZER]:
        changes.append(_change(_OPTIMIZER, run_settings, reference_settings))
    return changes


def changed_configuration(run: RunReader, reference: RunReader) -> list[SettingChange]:
    """The differences in versions, in the framework's settings and in probe's options."""
    run_settings = _configuration(run)
    reference_settings = _configuration(reference)
    changes = []
    for name in dict.fromkeys([*run_settings, *reference_settings]):
        is_in_both = name in run_settings and name in reference_settings
        if not is_in_both and run.is_dump != reference.is_dump:
            continue  # two tools record different settings
        if run_settings.get(name) != reference_settings.get(name):
            changes.append(_change(name, run_settings, reference_settings))
    return changes


def _hyperparameters(step: StepTensors) -> _Settings:
    settings: _Settings = defaultdict(set)
    for rank_tensors in step.ranks.values():
        _add_optimizer_options(settings, rank_tensors)
        _add_clipping(settings, rank_tensors)
    has_weight_decay = any(float(value) for value in settings.get("weight_decay", ()) if value[:1].isdigit())
    if not has_weight_decay:
        settings.pop("decoupled_weight_decay", None)
    settings.setdefault(CLIPPING, {"off"})
    return dict(settings)


def _add_optimizer_options(settings: _Settings, rank_tensors: RankTensors) -> None:
    # An option that is a tensor has its value in a record.
    tensor_values = {(tensor.call, tensor.slot): tensor.max for tensor in rank_tensors.with_role("hyperparameter")}
    for call in rank_tensors.calls_of_kind("update", "skip"):
        parameter_groups = call_arguments(call) or []
        for index, group in enumerate(parameter_groups):
            settings[_OPTIMIZER].add(call["name"].removesuffix(".step"))
            for name, value in group.items():
                if name in _WITHOUT_EFFECT or value is None:
                    continue
                value = tensor_values.get((call["seq"], f"{index}.{name}"), value)
                settings[name].add(_as_text(value))


def _add_clipping(settings: _Settings, rank_tensors: RankTensors) -> None:
    for call in rank_tensors.calls_of_kind("clip"):
        if call["name"] == "total_norm":
            continue
        arguments = call_arguments(call)
        # The limit is the first argument after the parameters.
        after_parameters = [*arguments["args"][1:], *arguments.get("kwargs", {}).values()]
        limit = next(iter(after_parameters), None)
        settings[CLIPPING].add(f"{call['name']} at {_as_text(limit)}")


def _configuration(run: RunReader) -> _Settings:
    settings: _Settings = defaultdict(set)
    for reader in run.readers.values():
        manifest = reader.stored.manifest
        entries: list[tuple[str, Any]] = [("the number of ranks", manifest.world_size), *manifest.versions.items()]
        for framework_settings in reader.settings:
            entries += framework_settings.items()
        for option, value in manifest.config.items():
            # `shards` only tells how to compare two layouts.
            if option != "shards":
                entries.append((f"the option {option}", value))
        for name, value in entries:
            settings[name].add("off" if value is None else _as_text(value))
    return dict(settings)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:.{_DIGITS}g}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return json.dumps(value)


def _change(name: str, run: _Settings, reference: _Settings) -> SettingChange:
    return SettingChange(name, _list_values(run.get(name)), _list_values(reference.get(name)))


def _list_values(values: set[str] | None) -> str:
    if values is None:
        return "absent"
    shown = sorted(values)[:MAX_VALUES_SHOWN]
    if len(values) > MAX_VALUES_SHOWN:
        shown.append("others")
    return " or ".join(shown)
