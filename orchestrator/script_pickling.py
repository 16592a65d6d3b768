"""Pickles `train_fn` and the launching script's classes and functions, for `script_module.py` to load in the ranks."""

import functools
import io
import sys
import types
from collections import defaultdict
from typing import Any

from ray import cloudpickle

from probe.orchestrator import script_module
from probe.orchestrator.script_module import Identity, PickledCall, Script
from probe.utils import formatting

# Of a definition that `train_fn` does not refer to, with the globals that it uses. Most are never asked for.
MAX_DEFINITION_BYTES = 4 << 20
MAX_SCRIPT_BYTES = 32 << 20
_MODULE_ATTRIBUTES = ("__file__", "__package__", "__doc__")
_CACHED_FUNCTION = type(functools.cache(len))
_DEFINITIONS = (type, types.FunctionType, _CACHED_FUNCTION)


def dump_call(train_fn: Any, args: tuple[Any, ...]) -> PickledCall:
    """Raises what pickle does if the call can't be pickled. Another definition that can't be is left out."""
    variables = vars(sys.modules["__main__"])
    reducer = _Reducer(variables)
    file = io.BytesIO()
    _Pickler(file, reducer).dump((train_fn, args))
    content = file.getvalue()
    in_call = set(reducer.reductions)

    definitions = {}
    left_out = {}
    room = MAX_SCRIPT_BYTES
    for name, definition in reducer.definitions.items():
        try:
            definitions[name] = _dump_within(min(room, MAX_DEFINITION_BYTES), definition, reducer)
            room -= len(definitions[name])
        except Exception as error:
            if id(definition) in in_call:
                definitions[name] = content
            elif isinstance(error, _TooLargeError):
                left_out[name] = "train_fn does not refer to it, and the globals that it uses are too large"
            else:
                left_out[name] = f"it can't be pickled ({formatting.error_summary(error)})"
    attributes = {name: variables[name] for name in _MODULE_ATTRIBUTES if name in variables}
    return PickledCall(content, Script(attributes, definitions, left_out))


def dump_result(result: Any) -> bytes:
    """In a rank. The script's definitions go by name: by value, they would overwrite the launcher's own."""
    file = io.BytesIO()
    _ResultPickler(file).dump(result)
    return file.getvalue()


class _Reducer:
    """Tells how to rebuild a class or function. It does so once for all pickles, since cloudpickle is slow at it."""

    def __init__(self, variables: dict[str, Any]) -> None:
        # Imported ones too: an older checkpoint may name a class that has since moved to a module.
        self.definitions = {name: value for name, value in list(variables.items()) if _is_definition(value)}
        # By `id`. Holding each object keeps its `id` from being used again.
        self.reductions: dict[int, tuple[Any, Any]] = {}
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, definition in self.definitions.items():
            self._names[id(definition)].append(name)
        self._cloudpickle: Any = cloudpickle.Pickler(io.BytesIO())
        # cloudpickle would give the script's functions new globals in each pickle.
        self._cloudpickle.globals_ref[id(variables)] = _ScriptGlobals()

    def reduce(self, definition: Any) -> Any:
        if id(definition) not in self.reductions:
            self.reductions[id(definition)] = (definition, self._reduce(definition))
        return self.reductions[id(definition)][1]

    def _reduce(self, definition: Any) -> Any:
        if isinstance(definition, _CACHED_FUNCTION):
            reduction = _reduce_cached_function(definition)
        else:
            reduction = self._cloudpickle.reducer_override(definition)
        match reduction:
            case (make, args, state, None, None, set_state):
                identity = Identity(id(definition), definition.__qualname__, tuple(self._names[id(definition)]))
                fill = functools.partial(script_module.fill, set_state)
                return script_module.restore, (identity, make, args), state, None, None, fill
        return reduction


def _is_definition(value: Any) -> bool:
    """`isinstance` would ask a lazy proxy for its class, and so make it load."""
    return issubclass(type(value), _DEFINITIONS)


def _reduce_cached_function(function: Any) -> Any:
    """cloudpickle leaves what `functools.lru_cache` has wrapped to pickle, which only names it."""
    if getattr(function, "__module__", None) != "__main__":
        return NotImplemented
    parameters = function.cache_parameters()
    args = (function.__wrapped__, parameters["maxsize"], parameters["typed"])
    return script_module.make_cached, args, function.__wrapped__, None, None, functools.update_wrapper


class _ScriptGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return script_module.script_globals, ()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, reducer: _Reducer) -> None:
        super().__init__(file)
        self._reducer = reducer

    def reducer_override(self, value: Any) -> Any:
        if _is_definition(value):
            return self._reducer.reduce(value)
        return NotImplemented


class _TooLargeError(Exception):
    pass


def _dump_within(max_bytes: int, definition: Any, reducer: _Reducer) -> bytes:
    class LimitedFile(io.BytesIO):
        def write(self, content: Any, /) -> int:
            if self.tell() + memoryview(content).nbytes > max_bytes:
                raise _TooLargeError
            return super().write(content)

    class LimitedPickler(_Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A tensor copies all of its bytes before the first is written.
            is_array = hasattr(type(value), "nbytes") and hasattr(type(value), "shape")
            if is_array and value.nbytes > max_bytes:
                raise _TooLargeError
            return super().reducer_override(value)

    file = LimitedFile()
    LimitedPickler(file, reducer).dump(definition)
    return file.getvalue()


class _ResultPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if script_module.is_from_script(value):
            return NotImplemented
        return super().reducer_override(value)
