"""What the hooks pass around: named sites, calls of them, and the call that each thread is inside of.

kernels/writer.h reads the fields of `Site` and `Call` by position.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from probe.storage.schema import PHASES
from probe.worker_hooks.config import Shards

USER, FORWARD, RECOMPUTE, BACKWARD, CLIP, OPTIMIZER = range(len(PHASES))


class Site(NamedTuple):
    """A named module, operator, parameter or collective, and what the user's options ask for it."""

    number: int
    name: str
    module: str | None
    is_selected: bool
    is_saved: bool
    # By role, how its plain tensors are declared to be split.
    shards: dict[str, Shards] | None


class Call(NamedTuple):
    """One call of a site. `seq` is -1 for a call that is under way but not journalled."""

    seq: int
    site: Site
    phase: int
    microbatch: int
    stack: int


# A call, a role and a slot. It is a plain tuple, since one is made for each tensor.
Use = tuple[Call, str, str]


class CallContext(threading.local):
    """What the calling thread is inside of."""

    call: Call | None = None
    module: Call | None = None
    phase = USER
    # The update that is under way was given a closure, which is the user's code.
    may_run_closure = False
    # The thread runs an operator or a model again, which must leave no trace.
    is_isolated = False
    # It replays a step. Each collective call is first shown to this, and goes on unless that raises.
    replay_gate: Callable[[str, dict[str, Any]], None] | None = None

    def current_phase(self, is_in_backward: bool) -> int:
        """The phase of what the thread does now."""
        module = self.module
        if is_in_backward:
            if module is not None and module.phase == RECOMPUTE:
                return RECOMPUTE
            return BACKWARD
        if module is not None:
            return module.phase
        return self.phase


class SideEffectError(Exception):
    """What is being run again in isolation would reach beyond its own copies."""
