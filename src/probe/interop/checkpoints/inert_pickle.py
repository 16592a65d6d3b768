"""Loads any pickle without importing or running what it names."""

import io
import pickle
from collections import OrderedDict
from typing import Any


class Inert:
    """Stands for an object of any class, or the result of any function. It keeps what the pickle gave that."""

    # Of the class or function, with its module.
    name = ""

    args: tuple[Any, ...]
    state: Any
    # What a dict or a list would hold.
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        self.state = None
        self.items = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def fields(self) -> dict[Any, Any]:
        """Its attributes. A class with slots pickles them as the second of a pair."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        fields: dict[Any, Any] = {}
        for part in parts:
            if isinstance(part, dict):
                fields |= part
        return fields


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def load(content: bytes) -> Any:
    """Plain values and containers are themselves, a class or function is a subclass of `Inert`, and all else is one."""
    return _Unpickler(io.BytesIO(content)).load()
