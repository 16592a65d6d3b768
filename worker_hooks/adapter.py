"""The interface between a session and the hooks of one framework."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from probe.storage.weights.writer import WeightLog
from probe.worker_hooks.capture.modules import Modules
from probe.worker_hooks.framework import RankInfo, Reader
from probe.worker_hooks.output.holder import HolderDescription
from probe.worker_hooks.recorder import Recorder

Guard = Callable[[], AbstractContextManager[None]]


class Adapter(Protocol):
    """Each framework's package has a module `adapter` with a class like this."""

    reader: Reader
    versions: dict[str, str]
    # Frames in these folders are never the user's source line.
    folders: tuple[str, ...]
    # Set by `install`.
    modules: Modules

    def install(self, recorder: Recorder) -> None:
        """Put the hooks in place."""

    def log_weights(self, log: WeightLog, holder: HolderDescription) -> None:
        """After `install`: log the weights that this process trains or computes with."""

    def log_probs(self, trainer: Any, rollout: Any, mask: Any, source: str | None) -> None:
        """The job has called `probe.log_probs`."""

    def guard_checkpoints(self, guard: Guard) -> None:
        """After `install`: write each checkpoint inside `guard`, which may wait or raise."""

    def finish(self) -> None:
        """Record what the end of the job shows. Called only when the training code has returned."""

    def uninstall(self) -> None:
        """Take all hooks away, also after an `install` that failed halfway."""

    def rank_info(self) -> RankInfo | None:
        """None while there is no default process group."""

    def agree_on(self, proposal: str) -> str | None:
        """The first proposal of any rank of the default group, without waiting for one. None if there is no group."""

    def user_step(self) -> None:
        """The job has called `probe.step`."""

    def log(self, scalars: Mapping[str, Any]) -> None:
        """The job has called `probe.log`."""
