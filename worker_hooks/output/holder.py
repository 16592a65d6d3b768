"""Describes this process for its weight log."""

import os
import socket
import sys
import uuid
from collections.abc import Callable

from probe.storage import processes
from probe.storage.layout import RankFiles
from probe.storage.weights.entries import Holder
from probe.worker_hooks.framework import RankInfo


class HolderDescription:
    """A process may get its process group and join the run after its first entries. `agree_on` is an adapter's."""

    def __init__(
        self,
        rank_info: Callable[[], RankInfo | None] = lambda: None,
        agree_on: Callable[[str], str | None] = lambda proposal: None,
        files: Callable[[], RankFiles | None] = lambda: None,
    ) -> None:
        self._rank_info = rank_info
        self._agree_on = agree_on
        self._files = files
        self._holder: Holder | None = None
        self.is_trainer = False

    def __call__(self) -> Holder:
        """The same object, until something has changed."""
        holder = self._holder or Holder(
            time_ns=0,
            host=socket.gethostname(),
            pid=os.getpid(),
            started_ns=processes.start_time_ns(),
            actor=_ray_actor_class(),
        )
        if holder.group is None and (rank_info := self._rank_info()) and rank_info.world_size > 1:
            group = self._agree_on(uuid.uuid4().hex) or ""
            holder = holder.model_copy(
                update={"group": group, "rank": rank_info.rank, "world_size": rank_info.world_size}
            )
        if holder.world is None and (files := self._files()):
            holder = holder.model_copy(update={"attempt": files.attempt, "world": files.world, "rank": files.rank})
        if holder.is_trainer != self.is_trainer:
            holder = holder.model_copy(update={"is_trainer": self.is_trainer})
        self._holder = holder
        return holder


def _ray_actor_class() -> str | None:
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    for actor in getattr(worker, "actors", {}).values():
        return type(actor).__name__
    return None
