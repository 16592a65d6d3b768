"""Parses the entries of a `dump.json`: keys such as `Module.fc1.Linear.forward.0`, and the values under them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_DEPTH = 16
_NAME = re.compile(r"(.+?)(?:\.(\d+))?\.(forward|backward|parameters_grad|debug)(?:\.(\d+))?")
_MODULE_PREFIXES = ("Module", "Cell")
# Parts of a module's path that wrappers add: at any depth, and only around the whole model.
_INNER_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_OUTER_WRAPPERS = ("module", "_backbone", "network")
_DTYPES = {"bool_": "bool", "half": "float16", "float": "float32", "double": "float64", "long": "int64"}


class Entry(NamedTuple):
    """One item of a dump's `data`, with its key taken apart."""

    key: str
    # "module", "op", "collective" or "saved".
    kind: str
    # Of a module, its path without wrappers: the model itself has an empty one.
    name: str
    # A module's class.
    type: str | None
    # "forward", "backward", "parameters_grad" or "debug".
    part: str
    # Counts the calls of this name in the step.
    number: int
    content: Any

    @property
    def forward_key(self) -> str:
        """The key of the same call's forward entry."""
        head, _, tail = self.key.rpartition(f".{self.part}")
        if not tail and self.kind == "module":
            tail = ".0"
        return f"{head}.forward{tail}"


def parse(key: str, content: Any) -> Entry | None:
    """None if the key has no known form."""
    match = _NAME.fullmatch(key)
    if match is None:
        return None
    # An operator has its number before the part, and a module after it.
    name, number_before, part, number_after = match.groups()
    index = int((number_after or number_before or "0")[:9])
    prefix, _, rest = name.partition(".")
    if part == "debug":
        return Entry(key, "saved", name, None, part, index, content)
    if prefix in _MODULE_PREFIXES:
        path, _, class_name = rest.rpartition(".")
        class_name = class_name.removeprefix("FSDP") or class_name
        return Entry(key, "module", without_wrappers(path), class_name, part, index, content)
    if prefix.endswith("Distributed"):
        return Entry(key, "collective", name, None, part, index, content)
    return Entry(key, "op", name, None, part, index, content)


def without_wrappers(path: str) -> str:
    """A module's path without what DDP, FSDP, `torch.compile` and the like have added to it."""
    parts = [part for part in path.split(".") if part and part not in _INNER_WRAPPERS]
    start = 0
    # Each of several models, such as a pipeline's chunks, has its number before its wrappers.
    if len(parts) > 1 and parts[0].isdecimal() and parts[1] == "module":
        start = 1
    while start < len(parts) and parts[start] in _OUTER_WRAPPERS:
        del parts[start]
    return ".".join(parts)


def is_tensor(value: Any) -> bool:
    return type(value) is dict and "shape" in value and type(value.get("dtype")) is str


def tensors(value: Any, slot: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """The tensors in a nested value, each with its slot: the path to it, as in `1.logits`."""
    if is_tensor(value):
        yield slot, value
        return
    if depth >= MAX_DEPTH or type(value) not in (list, dict) or _is_plain(value):
        return
    items = value.items() if type(value) is dict else enumerate(value)
    if slot:
        slot += "."
    for key, item in items:
        yield from tensors(item, f"{slot}{key}", depth + 1)


def plain(value: Any, depth: int = 0) -> Any:
    """A value in the form that the column `arguments` has."""
    if is_tensor(value):
        return {"$": "tensor"}
    if depth >= MAX_DEPTH:
        return {"$": "cut", "value": "depth"}
    if type(value) is list:
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if type(value) is not dict:
        return value
    if _is_plain(value):
        return plain(value["value"], depth + 1)
    return {key: plain(item, depth + 1) for key, item in value.items()}


def dtype_name(text: str) -> str:
    """probe's name for a dtype such as `torch.half` or `Float32`. A bare `float` is a monitor's, of unknown width."""
    name = text.rpartition(".")[2].lower()
    if name == "float" and "." not in text:
        return name
    return _DTYPES.get(name, name)


def number(value: Any) -> float | None:
    """A value as a float, or None if it is no number.

    A tool that has saved the file again may have quoted NaN and the infinities, or put a comma for the point.
    """
    if type(value) is float or value is None:
        return value
    if isinstance(value, str):
        value = value.replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def shape(value: Any) -> list[int] | None:
    """A tensor's shape, whose sizes another tool may have saved as floats or text. Raises ValueError."""
    if value is None:
        return None
    if type(value) is not list:
        raise ValueError("a shape is no list of sizes")
    sizes = []
    for size in value:
        if type(size) is not int:
            size = number(size)
        if size is None or not 0 <= size < 1 << 62 or size % 1:
            raise ValueError("a shape is no list of sizes")
        sizes.append(int(size))
    return sizes


def _is_plain(value: Any) -> bool:
    """Whether it is how a dump writes a Python value, as in `{"type": "int", "value": 3}`."""
    return type(value) is dict and len(value) == 2 and "value" in value and type(value.get("type")) is str
