"""Lets a collective of a replay run only once all of its members stand before it, so that no rank waits in vain.

They meet in the process group's store. One atomic write decides for each call, so either all make it or none does.
"""

import contextlib
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

from probe.storage.schema import P2P_OPS
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.collective_arguments import inputs_and_outputs
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError

DEADLINE_S = 10.0
_FIRST_PAUSE_S = 0.0005
_LONGEST_PAUSE_S = 0.05
_GO = "go"
_STOP = "stop"
# Their sizes may differ from rank to rank.
_UNEVEN_OPS = ("all_to_all", "gather", "scatter")


class NeedsPeersError(Exception):
    """A replay that one rank has begun alone has come to a collective."""


def refuse(op: str, arguments: dict[str, Any]) -> None:
    """The gate of a replay without peers. Megatron makes its calls on groups of one rank too."""
    if op in P2P_OPS or dist.ProcessGroup.unbox(arguments["process_group"]).size() > 1:
        raise NeedsPeersError(op)


class Peers:
    """Serves one replay. `name` is the same on all ranks, and on no earlier replay."""

    def __init__(self, name: str) -> None:
        self._prefix = f"probe/replay/{name}"
        self._num_calls: Counter[str] = Counter()
        self._has_stopped = False

    def gate(self, op: str, arguments: dict[str, Any]) -> None:
        """Returns once the call may run, and raises CannotReplayError if it must not."""
        if op in P2P_OPS:
            raise CannotReplayError("its forward pass sends or receives")
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if group.size() == 1:
            return
        members = compat.group_members(group)
        group_key = f"{group.group_name}-{hash(tuple(members))}"
        call_key = self._next_call(group_key)
        self._num_calls[group_key] += 1
        # The model may catch the error, and go on to its next call.
        if self._has_stopped or not self._all_have_come(call_key, _signature(op, arguments), group.size()):
            self._has_stopped = True
            raise CannotReplayError("its forward pass communicates, and a peer did not replay it too")

    def leave(self, *, has_found_origin: bool) -> None:
        """Spare the peers their wait. Once the origin is found, no rank needs to go on."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        with contextlib.suppress(RuntimeError):  # the rank that served the store has gone
            store = compat.default_store()
            for group_key in self._num_calls:
                store.compare_set(self._next_call(group_key), "", _STOP)
            if has_found_origin:
                store.set(f"{self._prefix}/over", "")

    def _next_call(self, group_key: str) -> str:
        return f"{self._prefix}/{group_key}/{self._num_calls[group_key]}"

    def _all_have_come(self, call_key: str, signature: str, num_members: int) -> bool:
        store = compat.default_store()
        if store.add(f"{call_key}/{signature}", 1) == num_members:
            return store.compare_set(call_key, "", _GO).decode() == _GO
        deadline_s = time.monotonic() + DEADLINE_S
        pause_s = _FIRST_PAUSE_S
        while not store.check([call_key]) and time.monotonic() < deadline_s:
            if pause_s == _LONGEST_PAUSE_S and store.check([f"{self._prefix}/over"]):
                break
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        return store.compare_set(call_key, "", _STOP).decode() == _GO


def _signature(op: str, arguments: dict[str, Any]) -> str:
    """Members that stand before different calls never add up."""
    if op in _UNEVEN_OPS:
        return op
    inputs, _ = inputs_and_outputs(op, arguments)
    return f"{op}-{sum(tensor.nbytes for tensor in inputs)}"
