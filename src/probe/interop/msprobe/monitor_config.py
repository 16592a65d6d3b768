"""Translates the configuration of either of msprobe's monitors to capture options."""

import glob
from collections.abc import Mapping
from typing import Any

from probe.interop.msprobe import entries
from probe.interop.msprobe.config_keys import refuse, text_list

# The second monitor has a section for each of these, under the key `monitors`.
_SECTIONS = ("module", "weight_grad", "optimizer", "param", "cc")
_SERIES_KEYS = {"xy_distribution", "wg_distribution", "mv_distribution", "param_distribution", "cc_distribution"}
_TELLING_KEYS = {*_SERIES_KEYS, "targets", "l2_targets", "recording_l2_features", "print_struct", "output_dir"}
_TRANSLATED_KEYS = {*_TELLING_KEYS, "monitors", "rank", "stop_step", "all_xy", "sa_order", "squash_name"}
_TRANSLATED_KEYS |= {"forward_only", "backward_only", "start_step", "step_interval", "collect_times", "module_ranks"}
# These choose among what probe always takes, or say how msprobe writes its files.
_WITHOUT_EFFECT = {"ops", "eps", "ndigits", "format", "alert", "stack_info", "append_output", "step_count_per_record"}
_WITHOUT_EFFECT |= {"monitor_mbs_grad", "framework", "async_write", "patch_optimizer_step"}
# These must be off. Each has what to use in its place.
_REFUSED = {
    "ur_distribution": "the metric update_ratio, which monitors=1 takes",
    "mg_direction": 'task="tensor" on the parameters, and compare the saved gradients and moments',
    "mg_distribution": 'task="tensor" on the parameters, and compare the saved gradients and moments',
    "dynamic_on": 'level="auto", or steps: probe reads its options once',
}


def is_monitors(content: Mapping[str, Any]) -> bool:
    """Whether a file of options is written for a monitor of msprobe's."""
    sections = content.get("monitors")
    has_sections = isinstance(sections, Mapping) and any(name in sections for name in _SECTIONS)
    return has_sections or bool(_TELLING_KEYS & content.keys())


def translate(content: Mapping[str, Any]) -> dict[str, Any]:
    """The capture options. Raises OptionError. `output_dir` is left to the caller."""
    for key, value in content.items():
        if key in _REFUSED:
            if value:
                refuse(key, value, _REFUSED[key])
        elif key not in _TRANSLATED_KEYS and key not in _WITHOUT_EFFECT:
            refuse(key, value, "one of probe's own options")
    options: dict[str, Any] = {"steps": _steps(content)}
    ranks = content.get("module_ranks", content.get("rank"))
    if ranks not in (None, []):
        options["ranks"] = ranks
    if content.get("print_struct"):
        return options | {"task": "structure"}
    if "monitors" in content:
        return options | _from_sections(_mapping(content, "monitors"))
    return options | _from_flags(content)


def _steps(content: Mapping[str, Any]) -> str:
    start = _count(content, "start_step", 0) or 0
    interval = _count(content, "step_interval", 1) or 1
    stops = []
    if (stop := _count(content, "stop_step", start + 1)) is not None:
        stops.append(stop)
    if (num_steps := _count(content, "collect_times", 1)) is not None:
        stops.append(start + num_steps * interval)
    last = min(stops) - 1 if stops else ""
    return f"{start}-{last} every {interval}"


def _from_flags(content: Mapping[str, Any]) -> dict[str, Any]:
    """The first monitor."""
    reads_modules = bool(content.get("xy_distribution"))
    targets = [] if content.get("all_xy") else list(filter(None, _mapping(content, "targets")))
    features = _mapping(content, "l2_targets") if content.get("recording_l2_features") else {}
    for key, names in features.items():
        if names and key not in ("linear_hook", "attention_hook"):
            refuse(key, names, "probe.log for a router's numbers")
    attention_names = list(map(_module_glob, text_list(features, "attention_hook")))
    if content.get("squash_name") and (targets or attention_names):
        refuse("squash_name", True, "the modules' full names, without it")

    monitors = {"every": 1, "spectra": "linear_hook" in features, "attention": False}
    options: dict[str, Any] = {"level": "module" if reads_modules else "step", "monitors": monitors}
    if attention_names:
        options["monitors"]["attention"] = {"names": attention_names, "layout": content.get("sa_order") or "s,b,h,d"}
    if targets:
        linear_names = map(_module_glob, text_list(features, "linear_hook"))
        options["include"] = [*map(_module_glob, targets), *attention_names, *linear_names]
    # They are about modules, and must not cost the weights' gradients.
    if reads_modules and content.get("forward_only") and not content.get("wg_distribution"):
        options["direction"] = "forward"
    elif reads_modules and content.get("backward_only"):
        options["direction"] = "backward"
    return options


def _from_sections(sections: Mapping[str, Any]) -> dict[str, Any]:
    """The second monitor."""
    enabled = set()
    for name in sections:
        if name not in _SECTIONS:
            refuse("monitors", name, f"any of {', '.join(_SECTIONS)}")
        if _mapping(sections, name).get("enabled", name == "module"):
            enabled.add(name)
    options: dict[str, Any] = {"level": "step", "monitors": {"every": 1, "spectra": False, "attention": False}}
    if "module" in enabled:
        options["level"] = "module"
    # Targets are parts of names. They choose modules only, where `include` would leave out parameters too.
    if enabled - {"cc"} == {"module"}:
        targets = text_list(_mapping(sections, "module"), "targets")
        options["include"] = [f"*{_module_glob(target)}*" for target in targets]
    return options


def _module_glob(name: str) -> str:
    """A name starts with the number of its model, as in `0:layers.1`."""
    path = str(name).rpartition(":")[2]
    return glob.escape(entries.without_wrappers(path)) or "*"


def _mapping(content: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = content.get(key) or {}
    if not isinstance(value, Mapping):
        refuse(key, value, "an object")
    return value


def _count(content: Mapping[str, Any], key: str, least: int) -> int | None:
    value = content.get(key)
    if value is not None and (type(value) is not int or value < least):
        refuse(key, value, f"a whole number from {least}")
    return value
