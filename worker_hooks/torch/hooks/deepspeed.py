"""Keeps a step open for all of `DeepSpeedEngine.step`, and records the updates that the engine skips.

The engine steps its optimizer once per parameter group, and then gathers the weights.
"""

import functools
from typing import Any

import numpy as np
from torch.optim import Optimizer

from probe.worker_hooks.coverage import UPDATE_SIGNALS
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.optimizers import LibraryScaler, Optimizers
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry


class Engines:
    """Follows each DeepSpeed engine from its first call on."""

    def __init__(
        self,
        recorder: Recorder,
        registry: TorchModuleRegistry,
        parameters: TorchParameters,
        optimizers: Optimizers,
        patches: Patches,
    ) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        self._optimizers = optimizers
        self._patches = patches
        self._is_step_wrapped = False

    def install(self) -> None:
        self._registry.on_instance_of("DeepSpeedEngine", self._watch)

    def _watch(self, engine: Any, engine_type: type) -> None:
        if not self._is_step_wrapped:
            self._is_step_wrapped = True
            self._recorder.clock.note_engine()
            self._patches.replace(engine_type, "step", self._wrap_step(vars(engine_type)["step"]))
        optimizer = _inner_optimizer(engine)
        if optimizer is None:
            return
        # It holds none of the model's parameters, so no search would tie it to the model.
        self._registry.optimizers.expect(optimizer)
        self._parameters.partitions.add(engine.optimizer)
        if engine.zero_optimization_partition_weights():
            self._parameters.note_master_weights(engine.module)

    def _wrap_step(self, original: Any) -> Any:
        recorder = self._recorder

        @functools.wraps(original)
        @compat.transparent
        def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
            if not recorder.policy.is_on:
                return original(engine, *args, **kwargs)
            steps_before = getattr(engine, "global_steps", None)
            skips_before = getattr(engine, "skipped_steps", None)
            scaler = _scaler_of(engine)
            recorder.clock.hold()
            try:
                with self._optimizers.scaled_by(scaler):
                    return original(engine, *args, **kwargs)
            finally:
                has_skipped = getattr(engine, "skipped_steps", None) != skips_before
                has_advanced = getattr(engine, "global_steps", None) != steps_before
                self._after_step(engine, scaler, has_skipped, has_advanced)

        return step

    @compat.hidden_from_modes
    def _after_step(self, engine: Any, scaler: LibraryScaler | None, has_skipped: bool, has_advanced: bool) -> None:
        recorder = self._recorder
        if not recorder.policy.is_on:
            return
        try:
            if has_skipped:
                self._record_skip(engine, scaler)
        except Exception as error:
            recorder.diagnostics.fail("skipped updates", error, UPDATE_SIGNALS)
        try:
            recorder.clock.release(has_advanced=has_advanced)
        except Exception as error:
            recorder.diagnostics.fail("the ends of steps", error)

    def _record_skip(self, engine: Any, scaler: LibraryScaler | None) -> None:
        """Without a loss scaler too, the engine skips an update whose gradient norm is not finite."""
        optimizer = _inner_optimizer(engine)
        if optimizer is None:
            return
        clock = self._recorder.clock
        clock.before_update(id(optimizer))
        if self._recorder.policy.is_active:
            self._parameters.record_dropped(self._parameters.partitions.reduced_gradients(engine.optimizer))
        else:
            self._recorder.coverage.miss(UPDATE_SIGNALS)
        if scaler is None:
            clock.after_drop(id(optimizer))
        else:
            with self._optimizers.scaled_by(scaler):
                self._optimizers.record_skip(optimizer)


def _inner_optimizer(engine: Any) -> Optimizer | None:
    """None for an engine that only infers. An engine's `getattr` goes on to its model."""
    outer = vars(engine).get("optimizer")
    inner = getattr(outer, "__dict__", {}).get("optimizer", outer)
    return inner if isinstance(inner, Optimizer) else None


def _scaler_of(engine: Any) -> LibraryScaler | None:
    """With the scale of the gradients that the engine now holds. Only float16 has one."""
    optimizer = vars(engine).get("optimizer")
    scale = getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", None)
    if not isinstance(scale, int | float) or not engine.fp16_enabled():
        return None
    return LibraryScaler(np.array(scale, np.float32))
