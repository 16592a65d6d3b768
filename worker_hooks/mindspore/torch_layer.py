"""PyTorch code on MindSpore. MSAdapter has MindSpore's tensors, and modules and optimizers like torch's."""

import contextlib
import sys
from typing import Any

from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.module_registry import MindSporeModuleRegistry
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


def watch_layer(
    layer: Any, recorder: Recorder, names: MindSporeModuleRegistry, cells: Cells, training: Training, patches: Patches
) -> None:
    under_way: list[contextlib.ExitStack] = []

    def before_update(optimizer: Any, *_: Any) -> None:
        if recorder.policy.is_on:
            under_way.append(stack := contextlib.ExitStack())
            stack.enter_context(training.updating(optimizer, [each.grad for each in names.trained_by(optimizer)]))

    def after_update(*_: Any) -> None:
        if under_way:
            under_way.pop().close()

    try:
        module_type, optimizers = layer.nn.Module, sys.modules[f"{layer.__name__}.optim.optimizer"]
        patches.on_undo(optimizers.register_optimizer_step_pre_hook(before_update).remove)
        patches.on_undo(optimizers.register_optimizer_step_post_hook(after_update).remove)
        names.module_types += (module_type,)
        names.optimizer_types += (optimizers.Optimizer,)
        cells.watch(module_type, patches)
    except (AttributeError, KeyError) as error:
        recorder.diagnostics.fail(f"the modules of this version of {layer.__name__}", error)
