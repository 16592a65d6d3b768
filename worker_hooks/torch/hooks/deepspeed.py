"""Keeps a step open for all of `DeepSpeedEngine.step`.

The engine steps its optimizer once per parameter group, and then gathers the weights.
"""

import functools
from typing import Any

from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat


def watch_engine(engine_type: type, recorder: Recorder, patches: Patches) -> None:
    """Wrap the engine's `step`, so that no optimizer's update ends the step before it returns."""
    original = vars(engine_type)["step"]

    @functools.wraps(original)
    @compat.transparent
    def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
        steps_before = getattr(engine, "global_steps", None)
        recorder.clock.hold()
        try:
            return original(engine, *args, **kwargs)
        finally:
            try:
                if recorder.policy.is_on:
                    has_advanced = getattr(engine, "global_steps", None) != steps_before
                    recorder.clock.release(has_advanced=has_advanced)
            except Exception as error:
                recorder.diagnostics.fail("the ends of steps", error)

    recorder.clock.note_engine()
    patches.replace(engine_type, "step", step)
