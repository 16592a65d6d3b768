"""msprobe's `config.json` as capture options. Each key is honoured, or refused by name."""

import glob
from collections.abc import Mapping
from typing import Any, NoReturn

from probe.interop.msprobe import entries
from probe.utils.errors import OptionError

_TASKS = {"statistics": "statistics", "tensor": "tensor", "structure": "structure"}
_TASKS |= {"overflow_check": "overflow", "nan_check": "overflow", "free_benchmark": "self_check"}
_OTHER_TASKS = {"acc_check": 'task="self_check"', "run_ut": 'task="self_check"', "grad_probe": "monitors=1"}
_LEVELS = {"L0": "module", "L1": "op", "mix": "op", "L2": "op", "debug": "step"}
_OWN_KEYS = {"dump_path", "rank", "step", "async_dump", "precision", "extra_info", "risk_level", "enable_dataloader"}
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
_OPERATORS |= {f"conv{dims}d": "convolution*" for dims in (1, 2, 3)}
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
    keys = _OWN_KEYS - {"rank", "step"} | _MONITOR_KEYS | {"statistics", "tensor", "overflow_check", "free_benchmark"}
    return (
        bool(keys & content.keys())
        or str(content.get("level")) in _LEVELS
        or str(content.get("task")) in ("overflow_check", "free_benchmark")
    )


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """`dump_path` is left to the caller. As in msprobe, the sections of other tasks are not in force."""
    if found := _MONITOR_KEYS & content.keys():
        raise OptionError(
            f"{min(found)!r} configures msprobe's monitor. Use monitors=1, which takes all of its series."
        )
    task, level = str(content.get("task") or "statistics"), str(content.get("level") or "L1")
    if task not in _TASKS:
        _refuse("task", task, _OTHER_TASKS.get(task, f"one of {', '.join(_TASKS)}"))
    if level not in _LEVELS:
        _refuse("level", level, f"one of {', '.join(_LEVELS)}")
    section = content.get(task) or {}
    if not isinstance(section, Mapping):
        _refuse(task, section, "an object with that task's keys")
    known = {"task", "level", *_OWN_KEYS, *_TASKS, *_OTHER_TASKS}
    for key, value in (*content.items(), *section.items()):
        if key in _ACCEPTED and value not in (*_ACCEPTED[key][0], None, ""):
            _refuse(key, value, _ACCEPTED[key][1])
        elif key not in _ACCEPTED and not (key in known if key in content else key in _SECTION_KEYS):
            _refuse(
                key,
                value,
                "nothing in its place: remove it"
                if key in ("preheat_step", "max_sample")
                else "one of probe's own options",
            )
    options: dict[str, Any] = {"task": "kernel" if level == "L2" else _TASKS[task], "level": _LEVELS[level]}
    options |= {
        new: content[old] for old, new in (("rank", "ranks"), ("step", "steps")) if content.get(old) not in (None, [])
    }
    options |= _selection(section) | _data_mode(_listed(section, "data_mode"))
    summary = section.get("summary_mode") or "statistics"
    if summary not in ("statistics", "md5", "xor"):
        _refuse("summary_mode", summary, '"statistics", "md5" or "xor"; for a graph, kernels.categories')
    options |= {"crc32": True} if summary == "md5" else {}
    if (count := section.get("overflow_nums")) is not None:
        options["max_overflows"] = 1 << 40 if count == -1 else count
    return options | (_self_check(section, options) if options["task"] == "self_check" else {})


def _selection(section: Mapping[str, Any]) -> dict[str, Any]:
    scope, names = _listed(section, "scope"), _listed(section, "list")
    options: dict[str, Any] = {"save": list(map(_glob, _listed(section, "tensor_list")))}
    if len(scope) > 1:
        ends = [entries.parse(each, None) for each in scope]
        if len(scope) > 2 or not all(each and each.kind == "module" for each in ends):
            _refuse(
                "scope",
                scope,
                "two modules, or the operators' names in list: probe does not number an operator's calls",
            )
        options["scope"] = list(map(_glob, scope))
    return options | {"include": list(map(_glob, [*names, *scope[: len(scope) == 1]]))}


def _glob(text: str) -> str:
    """Of a whole name, or of any part of one."""
    entry, (prefix, _, rest) = entries.parse(text, None), text.partition(".")
    if entry and entry.kind == "module":
        return glob.escape(entry.name) or "*"
    if prefix in ("Module", "Cell") and rest:
        parts = entries.without_wrappers(rest).split(".")
        return glob.escape(".".join(parts[:-1] if parts[1:] and parts[-1][:1].isupper() else parts)) + "*" * (
            not rest.endswith(".")
        )
    function = rest.partition(".")[0] if prefix in _API_PREFIXES and rest else text
    function = function.strip("_") if function.startswith("__") else function
    return _OPERATORS.get(function, f"*{glob.escape(function)}*")


def _data_mode(modes: list[str]) -> dict[str, str]:
    if unknown := set(modes) - {"all", "forward", "backward", "input", "output"}:
        _refuse("data_mode", min(unknown), "all, forward, backward, input or output")
    directions = {"forward", "backward"} & set(modes)
    sides = {"input", "output"} & set(modes)
    options = {"direction": directions.pop()} if len(directions) == 1 and "all" not in modes else {}
    return options | ({"side": f"{sides.pop()}s"} if len(sides) == 1 and "all" not in modes else {})


def _self_check(section: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """All perturbations are made, whichever one is named."""
    is_on_cpu = section.get("pert_mode") == "to_cpu" or section.get("fuzz_device") == "cpu"
    settings: dict[str, Any] = {"oracle": "cpu" if is_on_cpu else "precision"}
    if section.get("handler_type") == "fix":
        if not options["include"]:
            _refuse("handler_type", "fix", "list beside it, with the operators to fix")
        settings["fix"] = options["include"]
    return {"self_check": settings} | ({"direction": "forward"} if section.get("fuzz_stage") == "forward" else {})


def _listed(section: Mapping[str, Any], key: str) -> list[str]:
    values = section.get(key) or []
    if not isinstance(values, list) or not all(isinstance(each, str) and each for each in values):
        _refuse(key, values, "a list of texts")
    return values


def _refuse(key: str, value: Any, nearest: str) -> NoReturn:
    raise OptionError(f"msprobe's {key!r:.80} can't be honoured as {value!r:.80}. Use {nearest}.")
