"""What the name of a dump's entry says, and the values in it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_DEPTH = 16
_NAME = re.compile(r"(.+?)(?:\.(\d+))?\.(forward|backward|parameters_grad|debug)(?:\.(\d+))?")
_MODULE_PREFIXES = ("Module", "Cell")
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_backbone", "network")
_DTYPES = {"bool_": "bool", "half": "float16", "float": "float32", "double": "float64", "long": "int64"}


class Entry(NamedTuple):
    key: str
    # "module", "op", "collective" or "saved".
    kind: str
    # Of a module, its path without wrappers: the model itself has an empty one.
    name: str
    type: str | None
    part: str
    number: int
    content: Any

    @property
    def forward_key(self) -> str:
        head, _, tail = self.key.rpartition(f".{self.part}")
        return f"{head}.forward{tail or '.0' * (self.kind == 'module')}"


def parse(key: str, content: Any) -> Entry | None:
    found = _NAME.fullmatch(key)
    if found is None:
        return None
    name, before, part, after = found.groups()
    prefix, _, rest = name.partition(".")
    index = int((after or before or "0")[:9])
    if part == "debug":
        return Entry(key, "saved", name, None, part, index, content)
    if prefix in _MODULE_PREFIXES:
        path, _, kind = rest.rpartition(".")
        return Entry(key, "module", without_wrappers(path), kind.removeprefix("FSDP") or kind, part, index, content)
    return Entry(key, "collective" if prefix.endswith("Distributed") else "op", name, None, part, index, content)


def without_wrappers(path: str) -> str:
    """Each of several models, such as a pipeline's chunks, has its number before its wrappers."""
    parts = [part for part in path.split(".") if part and part not in _WRAPPERS[:3]]
    start = int(len(parts) > 1 and parts[0].isdecimal() and parts[1] == "module")
    while parts[start : start + 1] and parts[start] in ("module", *_WRAPPERS[3:]):
        del parts[start]
    return ".".join(parts)


def is_tensor(value: Any) -> bool:
    return type(value) is dict and "shape" in value and type(value.get("dtype")) is str


def tensors(value: Any, slot: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its slot."""
    if is_tensor(value):
        yield slot, value
    elif depth < MAX_DEPTH and type(value) in (list, dict) and not _is_plain(value):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from tensors(item, f"{slot}.{key}" if slot else str(key), depth + 1)


def plain(value: Any, depth: int = 0) -> Any:
    """As in the `arguments` of a call."""
    if is_tensor(value):
        return {"$": "tensor"}
    if depth >= MAX_DEPTH:
        return {"$": "cut", "value": "depth"}
    if type(value) is list:
        return [plain(item, depth + 1) for item in value]
    if type(value) is not dict:
        return {"$": "float", "value": repr(value)} if isinstance(value, float) and value - value != 0 else value
    if _is_plain(value):
        return plain(value["value"], depth + 1)
    return {key: plain(item, depth + 1) for key, item in value.items()}


def dtype_name(text: str) -> str:
    name = text.rpartition(".")[2].lower()
    return _DTYPES.get(name, name) if "." in text or name != "float" else name


def number(value: Any) -> float | None:
    """A tool that has saved the file again may have quoted NaN and the infinities, or put a comma for the point."""
    if type(value) is float or value is None:
        return value
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def shape(value: Any) -> list[int] | None:
    """Such a tool may also have made the sizes floats, or text."""
    if value is None:
        return None
    sizes = [size if type(size) is int else number(size) for size in value] if type(value) is list else [None]
    if any(size is None or not 0 <= size < 1 << 62 or size % 1 for size in sizes):
        raise ValueError("a shape is no list of sizes")
    return [int(size or 0) for size in sizes]


def _is_plain(value: Any) -> bool:
    return type(value) is dict and len(value) == 2 and "value" in value and type(value.get("type")) is str
