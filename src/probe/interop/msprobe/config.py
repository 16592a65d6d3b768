"""Translates msprobe's `config.json` to capture options. Each key is honoured, or refused by name."""

import glob
from collections.abc import Mapping
from typing import Any

from probe.interop.msprobe import entries, monitor_config
from probe.interop.msprobe.config_keys import refuse, text_list
from probe.utils.logs import get_logger

logger = get_logger(__name__)

# msprobe's tasks and levels, each with probe's.
_TASKS = {"statistics": "statistics", "tensor": "tensor", "structure": "structure"}
_TASKS |= {"overflow_check": "overflow", "nan_check": "overflow", "free_benchmark": "self_check"}
_TASKS |= {"exception_dump": "kernel"}
_LEVELS = {"L0": "module", "L1": "op", "mix": "op", "L2": "op", "debug": "step"}
# The tasks that are refused, each with what to use in its place.
_OTHER_TASKS = {"acc_check": 'task="self_check"', "run_ut": 'task="self_check"', "grad_probe": "monitors=1"}
_OWN_KEYS = {"dump_path", "rank", "step", "async_dump", "precision", "extra_info", "risk_level", "enable_dataloader"}
_TOP_KEYS = {"task", "level", *_OWN_KEYS, *_TASKS, *_OTHER_TASKS}
# The values that ask for nothing that probe doesn't do anyway, and what to use for the others.
_ACCEPTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "async_dump": ((True, False), "async_save"),
    "device": (("device", "host"), "kernels.taken_on"),
    "precision": (("high", "low"), "kernels.precision"),
    "extra_info": ((True, False), "nothing: stacks and the module tree are always kept"),
    "risk_level": (("ALL",), "include and exclude"),
    "enable_dataloader": ((False,), "nothing: probe finds the steps itself"),
    "check_mode": (("all",), 'kernels={"only": "overflow"}'),
    "file_format": (("npy",), "Run.tensor, which reads saved tensors"),
    "online_run_ut": ((False,), 'task="self_check"'),
    "fuzz_level": (("L1",), "include and exclude"),
    "if_preheat": ((False, True, "false", "true"), "nothing: limits follow from each call's own conditioning"),
    "pert_mode": (("improve_precision", "add_noise", "bit_noise", "no_change", "change_value", "to_cpu"), "self_check"),
    "fuzz_device": (("npu", "cpu"), "self_check.oracle"),
    "fuzz_stage": (("forward", "backward"), "direction"),
    "handler_type": (("check", "fix"), "self_check.fix"),
}
_SECTION_KEYS = {"scope", "list", "tensor_list", "data_mode", "summary_mode", "overflow_nums", "backward_input"}
# They tune `if_preheat`.
_SECTION_KEYS |= {"preheat_step", "max_sample"}
# Each with the `categories` that it asks of MindSpore's kernels. Any other record has all of these.
_SUMMARY_MODES = {"statistics": ["mean", "norm"], "max": [], "min": [], "mean": ["mean"], "l2norm": ["norm"]}
_SUMMARY_MODES |= {name: ["hash"] for name in ("md5", "xor", "hash")}
_SUMMARY_MODES |= {f"{name} count": ["counts"] for name in ("nan", "positive inf", "negative inf")}
_SUMMARY_MODES |= {f"{name}count": [] for name in ("", "zero ", "positive zero ", "negative zero ")}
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
    telling_keys = (_OWN_KEYS - {"rank", "step"}) | task_sections
    if telling_keys & content.keys() or monitor_config.is_monitors(content):
        return True
    own_tasks = ("overflow_check", "free_benchmark", "exception_dump")
    return str(content.get("level")) in _LEVELS or str(content.get("task")) in own_tasks


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """The capture options for a `config.json`. Raises OptionError.

    `dump_path` is left to the caller. As in msprobe, the sections of other tasks are not in force.
    """
    if monitor_config.is_monitors(content):
        return monitor_config.translate(content)
    task = str(content.get("task") or "statistics")
    level = str(content.get("level") or "L1")
    if task not in _TASKS:
        refuse("task", task, _OTHER_TASKS.get(task, f"one of {', '.join(_TASKS)}"))
    if level not in _LEVELS:
        refuse("level", level, f"one of {', '.join(_LEVELS)}")
    section = content.get(task) or {}
    if not isinstance(section, Mapping):
        refuse(task, section, "an object with that task's keys")
    _check_keys(content, section)

    options: dict[str, Any] = {"task": _TASKS[task], "level": _LEVELS[level]}
    if level == "L2" or task == "exception_dump":
        options["task"] = "kernel"
        options["kernels"] = _kernels(task, content, section)
    for key, option in (("rank", "ranks"), ("step", "steps")):
        if content.get(key) not in (None, []):
            options[option] = content[key]
    options |= _selection(section)
    options |= _data_mode(text_list(section, "data_mode"))
    if "md5" in _summary_modes(section) and options["task"] != "kernel":
        options["crc32"] = True
    if content.get("async_dump"):
        options["async_save"] = True
    if section.get("backward_input") and level == "L2":
        # msprobe runs the operator's backward on that file's gradient. probe dumps the job's own backward.
        options["direction"] = "backward"
    if task == "exception_dump":
        options.pop("steps", None)  # as in msprobe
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
                refuse(key, value, alternative)
            continue
        known = _TOP_KEYS if key in content else _SECTION_KEYS
        if key in known:
            continue
        refuse(key, value, "one of probe's own options")


def _selection(section: Mapping[str, Any]) -> dict[str, Any]:
    scope = text_list(section, "scope")
    names = [name for name in text_list(section, "list") if not _is_kernel_name(name)]
    options: dict[str, Any] = {"save": list(map(_glob, text_list(section, "tensor_list")))}
    if len(scope) == 1:
        names = [*names, *scope]
    elif len(scope) == 2:
        options["scope"] = list(map(_scope_bound, scope))
    elif scope:
        refuse("scope", scope, "two names, or list")
    options["include"] = list(map(_glob, names))
    return options


def _scope_bound(key: str) -> str:
    entry = entries.parse(key, None)
    if entry is not None and entry.kind == "module":
        return _glob(key)
    if entry is None or entry.kind != "op" or entry.part != "forward":
        refuse("scope", key, "the full name of a module or of an operator's forward call, as in Torch.relu.0.forward")
    function = entry.name.rpartition(".")[2]
    if function.startswith("__"):
        function = function.strip("_")
    bound = f"{_OPERATORS.get(function, glob.escape(function))}:{entry.number}"
    logger.warning(f"{key} in scope is taken for {bound}, which counts that operator's calls from any function")
    return bound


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
        refuse("data_mode", min(unknown), "all, forward, backward, input or output")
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


def _summary_modes(section: Mapping[str, Any]) -> list[str]:
    """A list names MindSpore's statistics."""
    mode = section.get("summary_mode") or "statistics"
    modes = [mode] if isinstance(mode, str) else text_list(section, "summary_mode")
    if unknown := set(modes) - _SUMMARY_MODES.keys():
        refuse("summary_mode", min(unknown), f"any of {', '.join(_SUMMARY_MODES)}")
    return modes


def _kernels(task: str, content: Mapping[str, Any], section: Mapping[str, Any]) -> dict[str, Any]:
    """What MindSpore dumps at level L2."""
    kernels: dict[str, Any] = {}
    if names := list(filter(_is_kernel_name, text_list(section, "list"))):
        kernels["names"] = names
    if content.get("async_dump"):
        kernels["synchronous"] = False
    if task == "exception_dump":
        kernels["only"] = "exception"
    elif task == "statistics":
        categories = ["min", "max"]  # an overflow shows in these
        for mode in _summary_modes(section):
            categories += _SUMMARY_MODES[mode]
        kernels["data"] = "statistics"
        kernels["categories"] = list(dict.fromkeys(categories))
        kernels["precision"] = section.get("precision") or "high"
        # Where the device can't take them, MindSpore would leave them out.
        if section.get("device") and not {"counts", "hash"} & set(categories):
            kernels["taken_on"] = section["device"]
    return kernels


def _is_kernel_name(text: str) -> bool:
    return "/" in text or text.startswith("name-regex(")


def _self_check(section: Mapping[str, Any], include: list[str]) -> dict[str, Any]:
    """All perturbations are made, whichever one is named."""
    settings: dict[str, Any] = {"oracle": "precision"}
    if section.get("pert_mode") == "to_cpu" or section.get("fuzz_device") == "cpu":
        settings["oracle"] = "cpu"
    if section.get("handler_type") == "fix":
        if not include:
            refuse("handler_type", "fix", "list beside it, with the operators to fix")
        settings["fix"] = include
    options: dict[str, Any] = {"self_check": settings}
    if section.get("fuzz_stage") == "forward":
        options["direction"] = "forward"
    return options
