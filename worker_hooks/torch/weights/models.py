"""What a process remembers of each model for its weight log. It keeps none of them alive."""

import hashlib
import sys
import time
import weakref
from collections import deque
from dataclasses import dataclass, field

from torch import nn

from probe.storage.weights import entries
from probe.storage.weights.entries import Entry
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.torch.module_registry import unwrapped
from probe.worker_hooks.torch.weights.calls import CallPattern
from probe.worker_hooks.torch.weights.snapshots import Description, Snapshot, layout_entry

OFTEN_S = 60.0


@dataclass(eq=False)
class Model:
    """`module` is the outermost one, with its wrappers."""

    name: str
    module: weakref.ref[nn.Module]
    member_ids: set[int]
    cost_s: float = 0.0
    logged_layout: list[Description] | None = None

    def is_whole(self, module: nn.Module) -> bool:
        """Whether that is all of the model, and no part such as a target network."""
        own = self.module()
        return own is not None and unwrapped(own) is unwrapped(module)

    def _layout_if_new(self, snapshot: Snapshot, time_ns: int) -> list[Entry]:
        if snapshot.descriptions == self.logged_layout:
            return []
        self.logged_layout = snapshot.descriptions
        return [layout_entry(self.name, snapshot.descriptions, time_ns)]


@dataclass(eq=False)
class Trained(Model):
    """A model that this process trains, and its present version."""

    number: int = 0
    step: int = 0
    made_ns: int = 0
    is_logged: bool = False
    num_logged: int = 0
    # Since its last update.
    has_gradients: bool = False
    has_gap: bool = False
    # If so, its ranks must all log the same versions.
    is_sharded: bool = False
    # Another rank logs the same values.
    is_replica: bool = False

    exported_at_s: deque[float] = field(default_factory=lambda: deque(maxlen=2))

    @property
    def is_exported_often(self) -> bool:
        """More often than for checkpoints. The syncs then go through `state_dict`, and other versions are not sent."""
        return len(self.exported_at_s) > 1 and time.monotonic() - self.exported_at_s[0] < OFTEN_S

    def renew(self, num_updates: int) -> None:
        """Its weights have changed. A number that has been logged is never used again."""
        self.number += max(num_updates, self.is_logged)
        self.made_ns = time.time_ns()
        self.is_logged = False

    def entries_of(self, snapshot: Snapshot, number: int, step: int, made_ns: int) -> list[Entry]:
        version = entries.Version(time_ns=made_ns, model=self.name, number=number, step=step, values=snapshot.values())
        return [*self._layout_if_new(snapshot, made_ns), version]


@dataclass(eq=False)
class Copy(Model):
    """A model that this process only calls."""

    calls: CallPattern = field(kw_only=True)
    caller: str = field(default_factory=lambda: _caller_digest())
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    logged_values: bytes | None = None
    is_changed: bool = False

    def entries_of(self, snapshot: Snapshot, use: entries.Use) -> list[Entry]:
        """It sets `is_changed`."""
        layout = self._layout_if_new(snapshot, use.time_ns)
        values = snapshot.values()
        self.is_changed = values != self.logged_values and self.logged_values is not None and not layout
        if self.is_changed:
            self.calls.note_change()
        if layout or values != self.logged_values:
            use = use.model_copy(update={"values": values})
        self.logged_values = values
        return [*layout, use]


def _caller_digest() -> str:
    """It tells a rollout worker from a reference model of the same class."""
    codes = [frame.f_code for frame in stacks.walk(sys._getframe())]
    names = [code.co_name for code in codes if not stacks.is_launcher(code.co_filename)]
    return hashlib.sha256(" ".join(names).encode(errors="replace")).hexdigest()[:16]
