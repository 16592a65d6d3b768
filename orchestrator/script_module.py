"""Rebuilds the launching script as `__main__` in a rank, and in the processes that a rank spawns.

pickle stores a class or a function by its name in `__main__`. So the script's definitions get their names there, and
the script itself is never run again. `script_pickling.py` makes what is loaded here. This module does not import Ray.
"""

import functools
import importlib.machinery
import multiprocessing.spawn
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from probe.utils import formatting
from probe.utils.errors import ProbeError


@dataclass(frozen=True)
class Script:
    """The launching process's `__main__`, which may also be a notebook or `python -c`."""

    # Such as `__file__`.
    attributes: dict[str, Any]
    # By name, a pickle that holds that class or function. It is loaded when the name is first looked up.
    definitions: dict[str, bytes]
    # By name, why a class or function is not among those.
    left_out: dict[str, str]


class PickledCall(NamedTuple):
    """`(train_fn, args)`, and the script that they come from."""

    content: bytes
    script: Script


class Identity(NamedTuple):
    """Of a class or function that is pickled by value, perhaps in several pickles."""

    # Its `id` in the launching process.
    key: int
    qualname: str
    # What the script calls it.
    names: tuple[str, ...]


class _Main:
    """The rebuilt module, and what has been loaded into it."""

    def __init__(self, script: Script) -> None:
        self.module = ModuleType("__main__")
        self.restored: dict[int, Any] = {}
        # The `id`s of the restored objects that have their state.
        self.filled: set[int] = set()
        self._script = script
        self._unloaded = dict(script.definitions)
        self._lock = threading.RLock()
        # multiprocessing does not run the file of a `__main__` that has such a name.
        name = ".".join(filter(None, (script.attributes.get("__package__"), "__main__")))
        spec = importlib.machinery.ModuleSpec(name, None)
        vars(self.module).update(script.attributes, __spec__=spec, __getattr__=self._look_up)

    def _look_up(self, name: str) -> Any:
        """On demand, so that a rank imports nothing for a function that only the launcher calls."""
        variables = vars(self.module)
        with self._lock:
            if name not in variables and name in self._unloaded:
                self._load(name)
        if name in variables:
            return variables[name]
        # pickle would replace the text of an AttributeError.
        if name in self._script.left_out:
            raise ProbeError(
                f"{name} of the launching script was not sent to the ranks: {self._script.left_out[name]}. "
                "Define it in a module that the ranks can import."
            )
        raise AttributeError(f"the launching script had no class or function {name!r} when it called launch")

    def _load(self, name: str) -> None:
        variables = vars(self.module)
        before = dict(variables)
        content = self._unloaded.pop(name)
        try:
            definition = pickle.loads(content)
        except Exception as error:
            self._script.left_out[name] = f"it can't be loaded there ({formatting.error_summary(error)})"
            variables.pop(name, None)
        else:
            variables.setdefault(name, definition)
        finally:
            # The pickle has the globals as they were at the launch, and the job may have changed them since.
            variables.update(before)


_main: _Main


def load_call(call: PickledCall) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Make the script this process's `__main__`, and return `(train_fn, args)`."""
    _install(call.script)
    return pickle.loads(call.content)


def _install(script: Script) -> None:
    global _main
    _main = _Main(script)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = _main.module
    original = multiprocessing.spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        """A spawned process unpickles this before all else, and ignores the keys that it does not know."""
        data = original(name)
        if sys.modules["__main__"] is _main.module:  # `probe run` puts a real script in its place
            set_import_path = _CallWhenLoaded(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]})
            data["probe"] = [set_import_path, _CallWhenLoaded(_install, script)]
        return data

    multiprocessing.spawn.get_preparation_data = get_preparation_data


class _CallWhenLoaded:
    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def script_globals() -> dict[str, Any]:
    """Called by a pickle, for the globals of the script's functions."""
    return vars(_main.module)


def restore(identity: Identity, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Called by a pickle. All pickles that hold a class or function give the same object."""
    if identity.key not in _main.restored:
        definition = _main.restored[identity.key] = make(*args)
        definition.__qualname__ = identity.qualname  # cloudpickle drops that of a nested class
        for name in identity.names:
            vars(_main.module).setdefault(name, definition)
    return _main.restored[identity.key]


def fill(set_state: Callable[[Any, Any], object], definition: Any, state: Any) -> None:
    """Called by a pickle. A second time would undo the job's changes to a class."""
    if id(definition) not in _main.filled:
        set_state(definition, state)
        _main.filled.add(id(definition))


def make_cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    """Called by a pickle."""
    return functools.lru_cache(maxsize, typed)(function)


def is_from_script(definition: Any) -> bool:
    """Whether this came from the launching script, where its qualified name leads to it."""
    if id(definition) not in _main.filled:
        return False
    found: Any = _main.module
    for name in definition.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is definition and definition.__module__ == "__main__" and sys.modules["__main__"] is _main.module
