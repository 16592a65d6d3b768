"""What a launch was asked to do, checked before anything starts."""

import datetime
import inspect
import itertools
import math
import numbers
import os
import sys
import sysconfig
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.runtime_env import RuntimeEnv

from probe.storage import manifest
from probe.storage.processes import Process, this_process
from probe.storage.remote.stores import Store
from probe.utils.errors import OptionError
from probe.worker_hooks import framework
from probe.worker_hooks.config import Capture, check_choice, suggest

DEVICES = ("auto", "cpu", "cuda", "npu")
MAX_HANG_TIMEOUT_S = 1e8


@dataclass(frozen=True)
class Job:
    pickled_call: bytes
    num_ranks: int
    store: Store
    framework: str
    device: str
    hang_timeout_s: float
    stops_on_error: bool
    capture: Capture
    resources: Mapping[str, float]
    # What each actor needs to be told, of a `runtime_env` that the Ray job as a whole does not have.
    actor_options: Mapping[str, Any] = field(default_factory=dict)
    last_step: int | None = None
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    folder: str = field(default_factory=os.getcwd)
    import_path: list[str] = field(default_factory=lambda: _own_import_path())
    launcher: Process = field(default_factory=this_process)


def _own_import_path() -> list[str]:
    """Without the interpreter's libraries, for which each rank's own environment stands."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return [path for path in map(os.path.abspath, sys.path) if not path.startswith(libraries)]


def check_num_ranks(value: Any) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not 1 <= int(value) <= manifest.MAX_WORLD_SIZE
    ):
        raise OptionError(f"num_ranks must be a whole number from 1 to {manifest.MAX_WORLD_SIZE:,}, not {value!r}.")
    return int(value)


def check_hang_timeout(value: Any) -> float:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    value = math.inf if value is None else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise OptionError(f"hang_timeout must be a positive number of seconds, or None for no limit, not {value!r}.")
    return min(float(value), MAX_HANG_TIMEOUT_S)


def check_framework(name: Any, capture: Capture) -> str:
    framework.check_installed(check_choice("framework", name, framework.FRAMEWORKS))
    framework.check_task(name, capture)
    return str(name)


def check_ranks(capture: Capture, num_ranks: int) -> None:
    if not capture.ranks.overlaps(range(num_ranks)):
        raise OptionError(
            f"ranks={str(capture.ranks)!r} selects none of the job's ranks, which are 0 to {num_ranks - 1}."
        )


def pickle_call(train_fn: Callable[..., Any], args: Any) -> bytes:
    if not callable(train_fn):
        raise OptionError(f"train_fn must be a function, not a {type(train_fn).__name__}. Pass it without calling it.")
    if inspect.iscoroutinefunction(train_fn) or inspect.isgeneratorfunction(train_fn):
        raise OptionError("train_fn must be a plain function: calling this one would not run its body.")
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple, not a {type(args).__name__}. For one argument write args=(value,).")
    try:
        inspect.signature(train_fn, follow_wrapped=False).bind(*args)
    except TypeError as error:
        raise OptionError(f"train_fn can't be called with the {len(args)} values in args: {error}.") from None
    except ValueError:
        pass  # it has no signature to check
    try:
        return cloudpickle.dumps((train_fn, tuple(args)))
    except Exception as error:
        raise OptionError(
            f"train_fn and args can't be sent to the ranks: {error}{_unpicklable_name(train_fn, args)}. "
            "Create locks, open files and connections inside train_fn."
        ) from None


def _unpicklable_name(train_fn: Any, args: Any) -> str:
    used: dict[str, Any] = {f"args[{index}]": value for index, value in enumerate(args)}
    if inspect.isfunction(train_fn):
        variables = inspect.getclosurevars(train_fn)
        used |= {**variables.nonlocals, **variables.globals}
    for name, value in used.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return f" (in {name})"
    return ""


def check_resources(resources: Any) -> dict[str, float]:
    example = "as in {'CPU': 8, 'memory': 32e9}"
    if not isinstance(resources, Mapping | None):
        raise OptionError(f"resources_per_rank must map Ray's resource names to amounts, {example}.")
    for name, amount in (resources or {}).items():
        is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not isinstance(name, str) or not is_number or not 0 <= float(amount) < math.inf:
            raise OptionError(f"resources_per_rank can't have {name!r}: {amount!r}. Give numbers by name, {example}.")
    return {name: float(amount) for name, amount in (resources or {}).items()}


def check_runtime_env(runtime_env: Any) -> dict[str, Any] | None:
    if runtime_env is None:
        return None
    if not isinstance(runtime_env, Mapping):
        raise OptionError("runtime_env must be a dict, as in {'working_dir': '.', 'env_vars': {'NAME': 'value'}}.")
    for key in runtime_env.keys() - RuntimeEnv.known_fields:
        raise OptionError(f"runtime_env has the unknown key {key!r}. {suggest(key, sorted(RuntimeEnv.known_fields))}")
    try:
        RuntimeEnv(**runtime_env)
    except (TypeError, ValueError) as error:
        raise OptionError(f"runtime_env is wrong: {manifest.redact(str(error))}") from None
    return dict(runtime_env)


def check_zoom(zoom: Any) -> Mapping[str, Any] | None:
    if isinstance(zoom, bool) or zoom is None:
        return {} if zoom else None
    if not isinstance(zoom, Mapping) or not set(zoom) <= {"args", "first_step"}:
        raise OptionError(
            "zoom must be True, False, or a dict with the keys 'args' and 'first_step' for the second run."
        )
    Capture.from_options({"first_step": zoom.get("first_step", 0)})
    return zoom


def default_output() -> Path:
    stem = Path("probe-runs", datetime.datetime.now().strftime("%m%d-%H%M%S"))
    names = itertools.chain([stem], (Path(f"{stem}-{number}") for number in itertools.count(2)))
    return next(path for path in names if not path.exists())
