"""Keeps our hooks out of a backward pass that is compiled. Each would become a part of its graph, and of its guards."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.gradients import Gradients
from probe.worker_hooks.torch.hooks.mode_switch import ModeSwitch
from probe.worker_hooks.torch.hooks.parameters import TorchParameters

_AS_IT_IS = nullcontext()


class CompiledAutograd:
    """Whether a pass is compiled shows only when it starts. The forward passes until the next one take it as a sign."""

    def __init__(self, recorder: Recorder, gradients: Gradients, parameters: TorchParameters) -> None:
        self._recorder = recorder
        self._gradients = gradients
        self._parameters = parameters
        self._switch: ModeSwitch | None = None

    def also_suspend(self, switch: ModeSwitch) -> None:
        """Compiled autograd refuses to run under a dispatch mode."""
        self._switch = switch

    @compat.never_compiled
    def around_backward(self, roots: Any) -> AbstractContextManager[None]:
        """Call it before each backward pass, and run the pass in its result."""
        recorder = self._recorder
        gradients = self._gradients
        is_compiled = compat.compiles_backward()
        if is_compiled or not gradients.is_enabled:
            recorder.coverage.miss(("activation_gradients",))
        gradients.is_enabled = not is_compiled
        if not is_compiled:
            return _AS_IT_IS
        message = "under compiled autograd, gradients are recorded only as they reach the optimizer"
        recorder.diagnostics.warn("compiled autograd", message)
        try:
            gradients.remove_hooks()
            self._parameters.remove_hooks()
            gradients.remove_from_graph(roots)
        except Exception as error:
            recorder.diagnostics.fail("gradients", error)
        if self._switch is None:
            return _AS_IT_IS
        return self._switch.suspended()
