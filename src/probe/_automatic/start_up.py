"""Runs as Python starts, from `rankprobe.pth`. It only watches for training, and imports little until that begins."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from probe._automatic import scopes
from probe._automatic.inference import InferenceTrigger
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.patches import Patches

# By module: the framework, and its class of optimizers. All ranks build theirs at the same point of the program.
_OPTIMIZERS = {
    "torch.optim.optimizer": "torch",
    "mindspore.nn.optim.optimizer": "mindspore",
    "mindspore.experimental.optim.optimizer": "mindspore",
}


class _Triggers:
    """Starts the recording at the first optimizer or backward pass, and then takes its patches away."""

    def __init__(self, output: str, config: str | None) -> None:
        self._output = output
        self._config = config
        self._patches = Patches()
        self._is_armed = False

    def arm(self) -> None:
        if self._is_armed:
            return
        self._is_armed = True
        scopes.inference = InferenceTrigger(self._output, self._patches)
        for name, framework in _OPTIMIZERS.items():
            when_imported(name, functools.partial(self._watch_optimizers, framework), self._patches)
        when_imported("torch.autograd", self._watch_backward, self._patches)

    def _watch_optimizers(self, framework: str, module: Any) -> None:
        original = module.Optimizer.__init__

        @functools.wraps(original)
        def initialise(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._fire(framework)

        self._patches.replace(module.Optimizer, "__init__", initialise)

    def _watch_backward(self, module: Any) -> None:
        """For a loop that updates its weights by itself."""
        original: Callable[..., Any] = module.backward

        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            self._fire("torch")
            return original(*args, **kwargs)

        self._patches.replace(module, "backward", backward)

    def _fire(self, framework: str) -> None:
        if not self._is_armed or (framework == "torch" and sys.modules["torch"].compiler.is_compiling()):
            return
        self._is_armed = False
        scopes.inference = None
        self._patches.undo()
        try:
            from probe._automatic import recording

            scopes.current = recording.Recording(self._output, self._config, framework, on_end=self.arm)
        except Exception as error:
            from probe.utils.logs import get_logger

            get_logger(__name__).warning("PROBE_OUTPUT is set, but this process is not recorded: %s", error)


def arm() -> None:
    """A virtual environment may run a `.pth` file twice."""
    if scopes.is_installed:
        return
    # A child may start in another folder.
    for name in ("PROBE_OUTPUT", "PROBE_CONFIG"):
        value = os.environ.get(name)
        if value and "://" not in value and not os.path.isabs(value):
            os.environ[name] = os.path.abspath(os.path.expanduser(value))
    scopes.install()
    _Triggers(os.environ["PROBE_OUTPUT"], os.environ.get("PROBE_CONFIG") or None).arm()
