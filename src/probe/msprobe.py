"""Stands in for msprobe's calls, with PyTorch or MindSpore: `from probe.msprobe import PrecisionDebugger, seed_all`."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import random
import shlex
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from probe import _attach, _training_calls
from probe.interop.msprobe import config
from probe.storage import layout
from probe.storage.remote.stores import Store
from probe.utils import limits, paths
from probe.utils.errors import OptionError, ProbeError
from probe.utils.logs import get_logger
from probe.worker_hooks import framework, session
from probe.worker_hooks.config import Capture
from probe.worker_hooks.config_files import read_mapping
from probe.worker_hooks.recorder import Recorder

logger = get_logger(__name__)

__all__ = ["PrecisionDebugger", "seed_all"]


class _Settings(NamedTuple):
    store: Store
    world: str | None
    capture: Capture


class PrecisionDebugger:
    """Writes a run to `dump_path`. A process has one, so the methods work on the class too."""

    _settings: ClassVar[_Settings | None] = None
    # Open from the first use until the process ends.
    _recording: ClassVar[contextlib.ExitStack | None] = None
    _step: ClassVar[int] = 0
    _is_paused: ClassVar[bool] = False
    _is_only_saving: ClassVar[bool] = False
    # The functions that `register_custom_api` has replaced, by their module's id and their name.
    _originals: ClassVar[dict[tuple[int, str], Any]] = {}

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: list[int | str] | None = None,
        model: Any = None,
    ) -> None:
        if PrecisionDebugger._recording is not None:
            return
        content = {}
        if config_path is not None:
            content = read_mapping(config_path, "config_path", "msprobe's keys to values")
        given = {"task": task, "dump_path": dump_path, "level": level, "step": step}
        for key, value in given.items():
            if value is not None:
                limits.check_size(key, value)
                content[key] = value
        output = _output_in(content.get("dump_path") or "dump_path")
        PrecisionDebugger._settings = _Settings(*_attach.checked(output, None, config.translate(content)))
        PrecisionDebugger._is_only_saving = content.get("level") == "debug"

    @classmethod
    def start(
        cls, model: Any = None, token_range: Any = None, rank_id: Any = None, scheduled_tokens: Any = None
    ) -> None:
        """Record from here on. Models are found unaided."""
        recorder = cls._recorder()
        if recorder is None:
            return
        if (token_range, rank_id, scheduled_tokens) != (None, None, None):
            message = "start's token_range, rank_id and scheduled_tokens have no effect. Use step and rank"
            recorder.diagnostics.tell("start", message)
        cls._set_paused(recorder, False)
        recorder.policy.hold_calls(False)

    @classmethod
    def stop(cls) -> None:
        """Modules and operators are no longer recorded. The step's update still is, since the verdict needs it."""
        recorder = cls._recorder_if_started()
        if recorder is not None:
            recorder.policy.hold_calls(True)

    @classmethod
    def step(cls) -> None:
        """End the step. Nothing is read until the next `start` or `save`."""
        PrecisionDebugger._step += 1
        recorder = cls._recorder_if_started()
        if recorder is not None:
            _training_calls.step()
            cls._set_paused(recorder, not cls._is_only_saving)

    @classmethod
    def save(cls, variable: Any, name: str, save_backward: bool = True) -> None:
        """As `probe.save`."""
        recorder = cls._recorder()
        if recorder is not None:
            cls._set_paused(recorder, False)
            _training_calls.save_value(name, variable, with_gradient=save_backward)

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Give the first step this number."""
        if type(step) is not int or step < 0:
            raise OptionError(f"set_init_step takes a whole number from 0, not {step!r}.")
        if cls._recording is not None:
            logger.warning("set_init_step has no effect after the first start. Call it before")
        PrecisionDebugger._step = step

    @classmethod
    def register_custom_api(cls, module: Any, api: str, api_prefix: str | None = None) -> None:
        """Record the calls of `module.api` as an operator."""
        original = getattr(module, api, None)
        if not callable(original):
            raise OptionError(f"{getattr(module, '__name__', module)} has no function {api!r}. Give its name.")
        name = f"{api_prefix or getattr(module, '__name__', 'Custom')}.{api}"

        @functools.wraps(original)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            return _training_calls.call(name, original, args, kwargs)

        if (id(module), api) not in cls._originals:
            cls._originals[id(module), api] = original
            setattr(module, api, recorded)

    @classmethod
    def restore_custom_api(cls, module: Any, api: str) -> None:
        """Undo `register_custom_api`."""
        original = cls._originals.pop((id(module), api), None)
        if original is not None:
            setattr(module, api, original)

    @classmethod
    def _recorder(cls) -> Recorder | None:
        """Recording begins at the first use, when the process group is there."""
        if cls._settings is None:
            raise ProbeError("make a PrecisionDebugger before you use it.")
        if cls._recording is None:
            cls._start_recording(cls._settings)
        return cls._recorder_if_started()

    @classmethod
    def _recorder_if_started(cls) -> Recorder | None:
        if cls._recording is None or session.current is None:
            return None
        return session.current.recorder

    @classmethod
    def _start_recording(cls, settings: _Settings) -> None:
        capture = settings.capture.model_copy(update={"first_step": cls._step})
        recording = PrecisionDebugger._recording = contextlib.ExitStack()
        recording.enter_context(_attach.recording(settings.store, settings.world, capture, None))
        atexit.register(cls._finish)
        multiprocessing.util.Finalize(None, cls._finish, exitpriority=0)  # a forked rank runs no exit handlers
        if session.current and os.environ.get("RANK", "0") == "0":
            logger.warning(f"recording. For the verdict, now or later: probe check {shlex.quote(str(settings.store))}")

    @classmethod
    def _set_paused(cls, recorder: Recorder, is_paused: bool) -> None:
        if is_paused and not cls._is_paused:
            recorder.pause()
        elif cls._is_paused and not is_paused:
            recorder.resume()
        PrecisionDebugger._is_paused = is_paused

    @classmethod
    def _finish(cls) -> None:
        recording = cls._recording
        PrecisionDebugger._recording = None
        PrecisionDebugger._step = 0
        PrecisionDebugger._is_paused = False
        if recording is None:
            return
        error = _attach.error_that_ended_script()
        if error is None:
            recording.close()
        else:
            recording.__exit__(type(error), error, error.__traceback__)


def _output_in(dump_path: object) -> Path:
    """The folder itself, unless msprobe's own files are there."""
    if not isinstance(dump_path, str | os.PathLike):
        raise OptionError(f"dump_path must be the path of a folder, not {dump_path!r:.80}.")
    folder = paths.expanded(dump_path)
    if os.path.isdir(folder) and any(folder.glob("step*")) and not (folder / layout.MANIFEST).exists():
        return folder / "probe"
    return folder


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, numpy and the framework. `mode` asks for deterministic kernels. `rm_dropout` ends dropout."""
    if type(seed) is not int or not 0 <= seed < 1 << 32:
        raise OptionError(f"seed must be a whole number from 0 to {(1 << 32) - 1}, not {seed!r}.")
    if is_enhanced:
        raise OptionError(
            "is_enhanced is not supported. Leave it out: probe compare tells if two runs' random states differ."
        )
    os.environ["PYTHONHASHSEED"] = str(seed)
    if mode:
        os.environ["HCCL_DETERMINISTIC"] = "true"
    random.seed(seed)
    np.random.seed(seed)
    framework.load(framework.in_use(), "seeding").seed(seed, is_deterministic=mode, without_dropout=rm_dropout)
