"""What a launch was asked to do, checked before anything starts."""

import datetime
import inspect
import math
import numbers
import os
import sys
import sysconfig
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray import cloudpickle
from ray.runtime_env import RuntimeEnv

from probe.analysis.check import Check, name_of
from probe.orchestrator import script_pickling
from probe.orchestrator.script_module import PickledCall
from probe.storage import manifest
from probe.storage.processes import Process, this_process
from probe.storage.remote.stores import Store
from probe.utils.errors import OptionError
from probe.worker_hooks import framework
from probe.worker_hooks.config import Capture, check_choice, suggest
from probe.worker_hooks.live_config import MAX_HANG_TIMEOUT_S

DEVICES = ("auto", "cpu", "cuda", "npu")


def _own_import_path() -> list[str]:
    """`sys.path` without the interpreter's libraries, since each rank has those of its own environment."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return [path for path in map(os.path.abspath, sys.path) if not path.startswith(libraries)]


@dataclass(frozen=True)
class Job:
    """The checked arguments of a launch, and what the ranks need to know of the launching process."""

    pickled_call: PickledCall
    num_ranks: int
    store: Store
    framework: str
    device: str
    hang_timeout_s: float
    stops_on_error: bool
    capture: Capture
    resources: Mapping[str, float]
    # Gives each actor a `runtime_env` that the Ray job as a whole does not have.
    actor_options: Mapping[str, Any] = field(default_factory=dict)
    # The second run of a zoom halts after this step.
    last_step: int | None = None
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    folder: str = field(default_factory=os.getcwd)
    import_path: list[str] = field(default_factory=_own_import_path)
    launcher: Process = field(default_factory=this_process)


class PickledChecks(NamedTuple):
    """The user's checks, for the coordinator."""

    names: tuple[str, ...]
    pickled: bytes | None


NO_CHECKS = PickledChecks((), None)


def pickle_checks(checks: Sequence[Check]) -> PickledChecks:
    if not checks:
        return NO_CHECKS
    try:
        return PickledChecks(tuple(map(name_of, checks)), cloudpickle.dumps(list(checks)))
    except Exception as error:
        raise OptionError(
            f"checks can't be sent to the coordinator: {error}. "
            "Create locks, open files and connections when update is first called."
        ) from None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_num_ranks(value: Any) -> int:
    is_whole = _is_number(value) and isinstance(value, numbers.Integral)
    if not is_whole or not 1 <= int(value) <= manifest.MAX_WORLD_SIZE:
        raise OptionError(f"num_ranks must be a whole number from 1 to {manifest.MAX_WORLD_SIZE:,}, not {value!r}.")
    return int(value)


def check_hang_timeout(value: Any) -> float:
    """Takes seconds, a timedelta or None, and returns seconds."""
    if value is None:
        return MAX_HANG_TIMEOUT_S
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if not _is_number(value) or not float(value) > 0:
        raise OptionError(f"hang_timeout must be a positive number of seconds, or None for no limit, not {value!r}.")
    return min(float(value), MAX_HANG_TIMEOUT_S)


def check_framework(name: Any, capture: Capture) -> str:
    """It must be known, installed, and able to do the task."""
    check_choice("framework", name, framework.FRAMEWORKS)
    framework.check_installed(name)
    framework.check_task(name, capture)
    return str(name)


def check_ranks(capture: Capture, num_ranks: int) -> None:
    """The option `ranks` must select a rank that exists."""
    if not capture.ranks.overlaps(range(num_ranks)):
        raise OptionError(
            f"ranks={str(capture.ranks)!r} selects none of the job's ranks, which are 0 to {num_ranks - 1}."
        )


def pickle_call(train_fn: Callable[..., Any], args: Any) -> PickledCall:
    """Checks that `train_fn(*args)` can be called, and packs both for the ranks."""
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
        return script_pickling.dump_call(train_fn, tuple(args))
    except Exception as error:
        raise OptionError(
            f"train_fn and args can't be sent to the ranks: {error}{_unpicklable_name(train_fn, args)}. "
            "Create locks, open files and connections inside train_fn."
        ) from None


def _unpicklable_name(train_fn: Any, args: Any) -> str:
    """As in " (in LOCK)", or empty if no single variable is at fault."""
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
    if resources is None:
        return {}
    if not isinstance(resources, Mapping):
        raise OptionError(f"resources_per_rank must map Ray's resource names to amounts, {example}.")
    for name, amount in resources.items():
        if not isinstance(name, str) or not _is_number(amount) or not 0 <= float(amount) < math.inf:
            raise OptionError(f"resources_per_rank can't have {name!r}: {amount!r}. Give numbers by name, {example}.")
    return {name: float(amount) for name, amount in resources.items()}


def check_runtime_env(runtime_env: Any) -> dict[str, Any] | None:
    if runtime_env is None:
        return None
    if not isinstance(runtime_env, Mapping):
        raise OptionError("runtime_env must be a dict, as in {'working_dir': '.', 'env_vars': {'NAME': 'value'}}.")
    known_keys = sorted(RuntimeEnv.known_fields)
    for key in runtime_env:
        if key not in known_keys:
            raise OptionError(f"runtime_env has the unknown key {key!r}. {suggest(key, known_keys)}")
    try:
        RuntimeEnv(**runtime_env)
    except (TypeError, ValueError) as error:
        raise OptionError(f"runtime_env is wrong: {manifest.redact(str(error))}") from None
    return dict(runtime_env)


def check_zoom(zoom: Any) -> Mapping[str, Any] | None:
    """Returns the options of the second run, or None if there is to be none."""
    if zoom is None or zoom is False:
        return None
    if zoom is True:
        return {}
    if not isinstance(zoom, Mapping) or not set(zoom) <= {"args", "first_step"}:
        raise OptionError(
            "zoom must be True, False, or a dict with the keys 'args' and 'first_step' for the second run."
        )
    Capture.from_options({"first_step": zoom.get("first_step", 0)})
    return zoom
