"""Finds the tensors in a nested value, and describes the rest as JSON."""

import dataclasses
import enum
import json
import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.framework import Reader

MAX_DEPTH = 8
MAX_ITEMS = 4096
MAX_VALUES = 20_000
MAX_TEXT = 200
# Of the values past these limits, this many are searched for a tensor.
MAX_SEARCHED = 200_000
MAX_INT_BITS = 1000

# Each tensor with its slot: the path to it, as in "0", "mask" or "1.logits".
SlotTensors = list[tuple[str, Any]]

_TENSOR = '{"$":"tensor"}'
_CONSTANTS = {None: "null", True: "true", False: "false"}
_INDICES = [str(index) for index in range(MAX_ITEMS)]
_quote = json.encoder.encode_basestring_ascii


def tagged(kind: str, value: Any = None) -> str:
    """The JSON for what JSON has no type for, as in {"$":"float","value":"inf"}."""
    content = {"$": kind}
    if value is not None:
        content["value"] = value
    return json.dumps(content, separators=(",", ":"))


class PytreeWalker:
    """Walks tuples, lists, mappings and dataclasses. It runs at each recorded call, so it writes its JSON directly.

    The private methods share three arguments. They append tensors to `found`. `parents` are the ids of the containers
    around the value. `budget` holds one number: how many more values may be visited.
    """

    def __init__(self, reader: Reader, diagnostics: Diagnostics | None = None) -> None:
        # None once it has been told of a cut.
        self._diagnostics = diagnostics
        self._tensor_type = reader.tensor_type
        self._describe_value = reader.describe_value

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[SlotTensors, str]:
        """The tensors among a call's arguments, and all the arguments as JSON."""
        if len(args) == 1 and not kwargs and isinstance(args[0], self._tensor_type):
            return [("0", args[0])], '{"args":[{"$":"tensor"}]}'
        found: SlotTensors = []
        budget = [MAX_VALUES]
        positional = self._sequence(args, "", found, (), budget)
        if not kwargs:
            return found, f'{{"args":{positional}}}'
        keywords = self._mapping(kwargs.items(), "", found, (), budget)
        return found, f'{{"args":{positional},"kwargs":{keywords}}}'

    def direct_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> SlotTensors:
        """The arguments that are tensors themselves. It takes a fraction of the time of a walk."""
        named = chain(zip(_INDICES, args, strict=False), kwargs.items())
        return [(slot, value) for slot, value in named if isinstance(value, self._tensor_type)]

    def value(self, value: Any) -> tuple[SlotTensors, str]:
        """The tensors in a value, and the value as JSON."""
        if isinstance(value, self._tensor_type):
            return [("", value)], _TENSOR
        found: SlotTensors = []
        return found, self._walk(value, "", found, (), [MAX_VALUES])

    def _walk(self, value: Any, slot: str, found: SlotTensors, parents: tuple[int, ...], budget: list[int]) -> str:
        kind = type(value)
        if value is None or kind is bool:
            return _CONSTANTS[value]
        if kind is int:
            if value.bit_length() < MAX_INT_BITS:
                return str(value)
            return tagged("cut", "size")
        if kind is float:
            if math.isfinite(value):
                return repr(value)
            return tagged("float", repr(value))
        if issubclass(kind, self._tensor_type) or issubclass(kind, np.ndarray):
            found.append((slot, value))
            return _TENSOR
        if kind is not tuple and kind is not list:
            leaf = self._leaf(value)
            if leaf:
                return leaf
        if id(value) in parents:
            return tagged("cut", "cycle")
        if len(parents) >= MAX_DEPTH:
            self._warn_if_tensors([value])
            return tagged("cut", "depth")

        prefix = f"{slot}." if slot else ""
        parents = (*parents, id(value))
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return self._mapping(zip(value._fields, value, strict=False), prefix, found, parents, budget)
        if issubclass(kind, (tuple, list, deque)):
            return self._sequence(value, prefix, found, parents, budget)
        if issubclass(kind, Mapping):
            return self._mapping(_stored_items(value), prefix, found, parents, budget)
        if dataclasses.is_dataclass(kind):
            return self._mapping(_dataclass_items(value), prefix, found, parents, budget)
        return tagged("object", kind.__qualname__)

    def _leaf(self, value: Any) -> str | None:
        """None if the value is of no known type, and so may be a container."""
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return tagged("enum", f"{kind.__name__}.{value.name}")
        if issubclass(kind, str):
            if len(value) <= MAX_TEXT:
                return _quote(value)
            return tagged("cut", value[:MAX_TEXT])
        framework_value = self._describe_value(value)
        if framework_value:
            return tagged(*framework_value)
        if value is Ellipsis:
            return tagged("ellipsis")
        if kind is slice:
            parts = (value.start, value.stop, value.step)
            return tagged("slice", [int(part) if isinstance(part, int | np.integer) else None for part in parts])
        if kind is complex:
            return tagged("complex", repr(value))
        if issubclass(kind, np.generic):
            return tagged(f"numpy.{value.dtype.name}", str(value)[:MAX_TEXT])
        if issubclass(kind, np.dtype):
            return tagged("numpy.dtype", value.name)
        return None

    def _sequence(
        self, values: Any, prefix: str, found: SlotTensors, parents: tuple[int, ...], budget: list[int]
    ) -> str:
        limit = min(MAX_ITEMS, budget[0], len(values))
        budget[0] -= limit
        visited = values
        if limit < len(values):
            visited = islice(values, limit)
        texts = []
        for index, value in zip(_INDICES, visited, strict=False):
            texts.append(self._walk(value, prefix + index, found, parents, budget))
        if limit < len(values):
            self._warn_if_tensors(islice(values, limit, None))
            texts.append(tagged("cut", "length"))
        return f"[{','.join(texts)}]"

    def _mapping(
        self,
        items: Iterable[tuple[Any, Any]],
        prefix: str,
        found: SlotTensors,
        parents: tuple[int, ...],
        budget: list[int],
    ) -> str:
        texts: list[str] = []
        items = iter(items)
        for key, value in items:
            if len(texts) >= MAX_ITEMS or budget[0] <= 0:
                self._warn_if_tensors(chain([value], map(operator.itemgetter(1), items)))
                texts.append(f'"...":{tagged("cut", "length")}')
                break
            budget[0] -= 1
            is_plain_key = isinstance(key, str | int | float | enum.Enum)
            name = str(key)[:MAX_TEXT] if is_plain_key else f"#{len(texts)}"
            text = self._walk(value, prefix + name, found, parents, budget)
            texts.append(f"{_quote(name)}:{text}")
        return f"{{{','.join(texts)}}}"

    def _warn_if_tensors(self, skipped: Iterable[Any]) -> None:
        diagnostics = self._diagnostics
        if diagnostics is None or not self._may_hold_tensors(skipped):
            return
        self._diagnostics = None
        limits = f"past item {MAX_ITEMS:,} of a list, {MAX_VALUES:,} values in all, or {MAX_DEPTH} levels of nesting"
        diagnostics.warn("nested values", f"the tensors in a call's arguments or results are not read {limits}")

    def _may_hold_tensors(self, values: Iterable[Any]) -> bool:
        """It goes level by level, so that a long list of numbers or strings is passed over in C."""
        room = MAX_SEARCHED
        seen: set[int] = set()
        while level := list(islice(values, room + 1)):
            room -= len(level)
            kinds = set(map(type, level))
            if room < 0 or any(issubclass(kind, (self._tensor_type, np.ndarray)) for kind in kinds):
                return True
            container_kinds = set(filter(_is_container, kinds))
            if not container_kinds:
                return False
            containers = {
                id(value): value for value in level if type(value) in container_kinds and id(value) not in seen
            }
            seen.update(containers)
            values = chain.from_iterable(map(_children, containers.values()))
        return False


def _is_container(kind: type) -> bool:
    return issubclass(kind, (tuple, list, deque, Mapping)) or dataclasses.is_dataclass(kind)


def _children(container: Any) -> Iterable[Any]:
    if isinstance(container, tuple | list | deque):
        return container
    items = _stored_items(container) if isinstance(container, Mapping) else _dataclass_items(container)
    return map(operator.itemgetter(1), items)


def _stored_items(mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """A lazy mapping would load or compute its values if asked for them, so only stored ones are taken."""
    if isinstance(mapping, dict):
        return dict.items(mapping)
    stored = getattr(mapping, "__dict__", {}).get("data")  # UserDict, as in Hugging Face's BatchEncoding
    if type(stored) is dict:
        return stored.items()
    return ()


def _dataclass_items(value: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(type(value)):
        yield field.name, getattr(value, field.name, None)


def numbered(tensors: list[Any]) -> SlotTensors:
    """Each tensor with its index as its slot."""
    return [(str(index), tensor) for index, tensor in enumerate(tensors)]
