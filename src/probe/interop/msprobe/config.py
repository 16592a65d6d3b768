"""Translates msprobe's `config.json` to capture options. Each key is honoured, or refused by name."""

import glob
from collections.abc import Mapping
from typing import Any, NoReturn

from probe.interop.msprobe import entries
from probe.utils.errors import OptionError

# msprobe's tasks and levels, each with probe's.
_TASKS = {"statistics": "statistics", "tensor": "tensor", "structure": "structure"}
_TASKS |= {"overflow_check": "overflow", "nan_check": "overflow", "free_benchmark": "self_check"}
_LEVELS = {"L0": "module", "L1": "op", "mix": "op", "L2": "op", "debug": "step"}
# The tasks that are refused, each with what to use in its place.
_OTHER_TASKS = {"acc_check": 'task="self_check"', "run_ut": 'task="self_check"', "grad_probe": "monitors=1"}
_OWN_KEYS = {"dump_path", "rank", "step", "async_dump", "precision", "extra_info", "risk_level", "enable_dataloader"}
_TOP_KEYS = {"task", "level", *_OWN_KEYS, *_TASKS, *_OTHER_TASKS}
_MONITOR_KEYS = {"targets", "xy_distribution", "wg_distribution", "mv_distribution", "param_distribution", "output_dir"}
# The values that ask for nothing that probe doesn't do anyway, and what to use for the others.
_ACCEPTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "async_dump": ((True, False), "nothing: probe never waits for a device"),
    "precision": (("high", "low"), "nothing: statistics are always taken in high precision"),
    "extra_info": ((True, False), "nothing: stacks and the module tree are always kept"),
    "risk_level": (("ALL",), "include and exclude"),
    "enable_dataloader": ((False,), "nothing: probe finds the steps itself"),
    "check_mode": (("all",), 'kernels={"only": "overflow"}'),
    "file_format": (("npy",), "Run.tensor, which reads saved tensors"),
    "online_run_ut": ((False,), 'task="self_check"'),
    "fuzz_level": (("L1",), "include and exclude"),
    "if_preheat": ((False,), "nothing: limits follow from each call's own conditioning"),
    "pert_mode": (("improve_precision", "add_noise", "bit_noise", "no_change", "change_value", "to_cpu"), "self_check"),
    "fuzz_device": (("npu", "cpu"), "self_check.oracle"),
    "fuzz_stage": (("forward", "backward"), "direction"),
    "handler_type": (("check", "fix"), "self_check.fix"),
}
_SECTION_KEYS = ("scope", "list", "tensor_list", "data_mode", "summary_mode", "overflow_nums")
# msprobe names a function of Python's, and probe the operator that it runs.
_OPERATORS = {"linear": "*mm", "matmul": "*mm", "truediv": "div", "cross_entropy": "*nll_loss*"}
_OPERATORS |= dict.fromkeys(("conv1d", "conv2d", "conv3d"), "convolution*")
_API_PREFIXES = (
    "Functional",
    "Tensor",
    "Torch",
    "VF",
    "Aten",
    "NPU",
    "Mint",
    "MintFunctional",
    "Primitive",
    "Distributed",
)


def is_msprobes(content: Mapping[str, Any]) -> bool:
    """Whether a file of options is written for msprobe, and not for probe."""
    task_sections = {"statistics", "tensor", "overflow_check", "free_benchmark"}
    telling_keys = (_OWN_KEYS - {"rank", "step"}) | _MONITOR_KEYS | task_sections
    if telling_keys & content.keys():
        return True
    return str(content.get("level")) in _LEVELS or str(content.get("task")) in ("overflow_check", "free_benchmark")


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """The capture options for a `config.json`. Raises OptionError.

    `dump_path` is left to the caller. As in msprobe, the sections of other tasks are not in force.
    """
    if monitor_keys := _MONITOR_KEYS & content.keys():
        raise OptionError(
            f"{min(monitor_keys)!r} configures msprobe's monitor. Use monitors=1, which takes all of its series."
        )
    task = str(content.get("task") or "statistics")
    level = str(content.get("level") or "L1")
    if task not in _TASKS:
        _refuse("task", task, _OTHER_TASKS.get(task, f"one of {', '.join(_TASKS)}"))
    if level not in _LEVELS:
        _refuse("level", level, f"one of {', '.join(_LEVELS)}")
    section = content.get(task) or {}
    if not isinstance(section, Mapping):
        _refuse(task, section, "an object with that task's keys")
    _check_keys(content, section)

    options: dict[str, Any] = {"task": _TASKS[task], "level": _LEVELS[level]}
    if level == "L2":
        options["task"] = "kernel"
    for key, option in (("rank", "ranks"), ("step", "steps")):
        if content.get(key) not in (None, []):
            options[option] = content[key]
    options |= _selection(section)
    options |= _data_mode(_text_list(section, "data_mode"))
    options |= _summary_mode(section)
    max_overflows = section.get("overflow_nums")
    if max_overflows == -1:
        max_overflows = 1 << 40  # no limit
    if max_overflows is not None:
        options["max_overflows"] = max_overflows
    if options["task"] == "self_check":
        options |= _self_check(section, options["include"])
    return options


def _check_keys(content: Mapping[str, Any], section: Mapping[str, Any]) -> None:
    for key, value in (*content.items(), *section.items()):
        if key in _ACCEPTED:
            accepted, alternative = _ACCEPTED[key]
            if value not in (*accepted, None, ""):
                _refuse(key, value, alternative)
            continue
        known = _TOP_KEYS if key in content else _SECTION_KEYS
        if key in known:
            continue
        if key in ("preheat_step", "max_sample"):
            _refuse(key, value, "nothing in its place: remove it")
        _refuse(key, value, "one of probe's own options")


def _selection(section: Mapping[str, Any]) -> dict[str, Any]:
    scope = _text_list(section, "scope")
    names = _text_list(section, "list")
    options: dict[str, Any] = {"save": list(map(_glob, _text_list(section, "tensor_list")))}
    if len(scope) == 1:
        names = [*names, *scope]
    elif len(scope) == 2 and all(map(_is_module_key, scope)):
        options["scope"] = list(map(_glob, scope))
    elif scope:
        alternative = "two modules, or the operators' names in list: probe does not number an operator's calls"
        _refuse("scope", scope, alternative)
    options["include"] = list(map(_glob, names))
    return options


def _is_module_key(text: str) -> bool:
    entry = entries.parse(text, None)
    return entry is not None and entry.kind == "module"


def _glob(text: str) -> str:
    """probe's pattern for the key of an entry, or for any part of one."""
    entry = entries.parse(text, None)
    if entry and entry.kind == "module":
        return glob.escape(entry.name) or "*"
    prefix, _, rest = text.partition(".")
    if prefix in ("Module", "Cell") and rest:
        return _module_glob(rest)
    function = text
    if prefix in _API_PREFIXES and rest:
        function = rest.partition(".")[0]
    if function.startswith("__"):
        function = function.strip("_")
    return _OPERATORS.get(function, f"*{glob.escape(function)}*")


def _module_glob(path_start: str) -> str:
    parts = entries.without_wrappers(path_start).split(".")
    if len(parts) > 1 and parts[-1][:1].isupper():
        parts.pop()  # the module's class
    pattern = glob.escape(".".join(parts))
    if path_start.endswith("."):
        return pattern
    return f"{pattern}*"


def _data_mode(modes: list[str]) -> dict[str, str]:
    if unknown := set(modes) - {"all", "forward", "backward", "input", "output"}:
        _refuse("data_mode", min(unknown), "all, forward, backward, input or output")
    if "all" in modes:
        return {}
    options = {}
    directions = {"forward", "backward"} & set(modes)
    if len(directions) == 1:
        options["direction"] = directions.pop()
    sides = {"input", "output"} & set(modes)
    if len(sides) == 1:
        options["side"] = f"{sides.pop()}s"
    return options


def _summary_mode(section: Mapping[str, Any]) -> dict[str, bool]:
    mode = section.get("summary_mode") or "statistics"
    if mode not in ("statistics", "md5", "xor"):
        _refuse("summary_mode", mode, '"statistics", "md5" or "xor"; for a graph, kernels.categories')
    if mode == "md5":
        return {"crc32": True}
    return {}


def _self_check(section: Mapping[str, Any], include: list[str]) -> dict[str, Any]:
    """All perturbations are made, whichever one is named."""
    settings: dict[str, Any] = {"oracle": "precision"}
    if section.get("pert_mode") == "to_cpu" or section.get("fuzz_device") == "cpu":
        settings["oracle"] = "cpu"
    if section.get("handler_type") == "fix":
        if not include:
            _refuse("handler_type", "fix", "list beside it, with the operators to fix")
        settings["fix"] = include
    options: dict[str, Any] = {"self_check": settings}
    if section.get("fuzz_stage") == "forward":
        options["direction"] = "forward"
    return options


def _text_list(section: Mapping[str, Any], key: str) -> list[str]:
    values = section.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, str) and value for value in values):
        _refuse(key, values, "a list of texts")
    return values


def _refuse(key: str, value: Any, nearest: str) -> NoReturn:
    raise OptionError(f"msprobe's {key!r:.80} can't be honoured as {value!r:.80}. Use {nearest}.")
