"""Logs the weights of a process that computes with a model and does not train, if it works for a job that does."""

import contextlib
import functools
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from probe._automatic import results
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.patches import Patches

if TYPE_CHECKING:
    from probe.storage.weights.writer import WeightLog
    from probe.worker_hooks.torch.weights.watch import WeightWatch

# Their workers may be no Ray actors, and start before any trainer.
_ENGINES = ("vllm", "sglang")
# A process calls one of these before it uses a model, and none of them often.
_MODULE_METHODS = ("register_parameter", "__setstate__", "load_state_dict", "train")
_RAY_WORKER_MODE = 1
LOOK_EVERY_S = 0.5
LOG_NAN_EVERY_S = 1.0


class InferenceTrigger:
    """It imports little until the first call of a model. `patches` are undone when the process begins to train."""

    def __init__(self, output: str, patches: Patches) -> None:
        self._output = output
        self._patches = patches
        self._waiting = Patches()
        self._is_waiting = True
        self._has_started = False
        self._watch: WeightWatch | None = None
        self._looked_at_s = -LOOK_EVERY_S
        self._nan_log: WeightLog | None = None
        self._logged_nan_at_s = -LOG_NAN_EVERY_S
        patches.on_undo(self._give_way)
        when_imported("torch", self._watch_modules, self._waiting)

    def start(self) -> "WeightWatch | None":
        """None if the run can't be written."""
        if self._has_started:
            return self._watch
        self._give_way()
        try:
            from probe.storage import manifest
            from probe.worker_hooks import session
            from probe.worker_hooks.config import Capture
            from probe.worker_hooks.torch.weights.in_inference import InferenceWeights

            capture = Capture.from_options({"config": os.environ.get("PROBE_CONFIG") or None})
            if capture.weight_sync and session.current is None:
                weights = InferenceWeights(manifest.check_output(self._output, may_hold_run=True))
                weights.install(self._patches)
                self._watch = weights.watch
        except Exception as error:
            from probe.utils.logs import get_logger

            get_logger(__name__).warning("PROBE_OUTPUT is set, but this process's weights are not checked: %s", error)
        return self._watch

    def screen_result(self, name: str, arguments: Any, result: Any) -> None:
        """Log a NaN in what a Ray task or an actor's method has returned."""
        with contextlib.suppress(Exception):
            counts = results.count_nan(result)
            if counts.num_nan and time.monotonic() - self._logged_nan_at_s >= LOG_NAN_EVERY_S:
                self._logged_nan_at_s = time.monotonic()
                self._log_nan(name, counts, were_inputs_finite=not results.count_nan(arguments).num_nan)

    def _log_nan(self, name: str, counts: results.Counts, *, were_inputs_finite: bool) -> None:
        from probe.storage import manifest
        from probe.storage.weights.entries import NonFinite
        from probe.storage.weights.writer import WeightLog
        from probe.worker_hooks.output.holder import HolderDescription

        if self._nan_log is None:
            self._nan_log = WeightLog(manifest.check_output(self._output, may_hold_run=True))
            self._nan_log.add(HolderDescription()())
        self._nan_log.add(
            NonFinite(
                time_ns=time.time_ns(),
                model=None,
                where=name,
                num_nan=counts.num_nan,
                numel=counts.numel,
                were_inputs_finite=were_inputs_finite,
            )
        )

    def _give_way(self) -> None:
        self._is_waiting = False
        self._has_started = True
        self._waiting.undo()

    def _watch_modules(self, torch: Any) -> None:
        for name in _MODULE_METHODS:
            self._waiting.replace(torch.nn.Module, name, self._looking(torch, getattr(torch.nn.Module, name)))

    def _looking(self, torch: Any, original: Any) -> Any:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._is_waiting and self._works_for_trainer():
                self._is_waiting = False
                self._waiting.undo()
                self._await_call(torch)
            return original(*args, **kwargs)

        return method

    def _await_call(self, torch: Any) -> None:
        original = torch.nn.Module.__call__
        is_compiling = torch.compiler.is_compiling

        def begin() -> bool:
            return not self._has_started and self.start() is not None

        @functools.wraps(original)
        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and begin():
                return torch.nn.Module.__call__(module, *args, **kwargs)
            return original(module, *args, **kwargs)

        self._waiting.replace(torch.nn.Module, "__call__", __call__)

    def _works_for_trainer(self) -> bool:
        if is_ray_worker() or any(engine in sys.modules for engine in _ENGINES):
            return True
        if time.monotonic() - self._looked_at_s < LOOK_EVERY_S or not os.path.isdir(f"{self._output}/manifest"):
            return False
        self._looked_at_s = time.monotonic()
        try:
            from probe.storage import attempts
            from probe.storage.remote import stores

            return attempts.is_running(stores.at(self._output))
        except Exception:
            return False


def is_ray_worker() -> bool:
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return getattr(worker, "mode", None) == _RAY_WORKER_MODE
