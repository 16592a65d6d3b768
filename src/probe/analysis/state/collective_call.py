"""Process groups, and the calls that ranks make on them."""

from dataclasses import dataclass, field
from functools import cached_property

from probe.analysis.ingest.rank_updates import Row
from probe.storage.events import Stall
from probe.storage.schema import P2P_OPS
from probe.utils import formatting


@dataclass(frozen=True, eq=False)
class Group:
    """A process group. All ranks share one object for it."""

    name: str
    members: tuple[int, ...]

    @cached_property
    def member_set(self) -> frozenset[int]:
        return frozenset(self.members)


@dataclass(eq=False, slots=True)
class CollectiveCall:
    """One rank's call of a collective, a send or a receive."""

    rank: int
    # Of the table `collectives`.
    row: Row
    group: Group
    source: str | None
    # Whether the rank has never made this call with these sizes, or after the one before it.
    is_novel: bool
    # Where the rank was held up just before it made this call, outside any other.
    after_stall: Stall | None
    # The last step up to this call in which the rank's sequence of calls changed.
    last_changed_step: int = -1
    # The name of the thread, unless it is the training's.
    thread: str | None = None
    # Of the table `completions`.
    completion: Row | None = None
    blocked_s: float = 0.0
    # By rank, the calls that belong together, this one included.
    match: "dict[int, CollectiveCall]" = field(default_factory=dict)

    @property
    def op(self) -> str:
        return self.row["op"]

    @property
    def seq(self) -> int:
        return self.row["seq"]

    @property
    def step(self) -> int:
        return self.row["step"]

    @property
    def is_p2p(self) -> bool:
        return self.row["op"] in P2P_OPS

    @property
    def has_succeeded(self) -> bool:
        return self.completion is not None and not self.completion["error"]

    @property
    def is_settled(self) -> bool:
        """It has succeeded, and all its peers' calls are known."""
        num_expected = 2 if self.is_p2p else len(self.group.members)
        return len(self.match) == num_expected and self.has_succeeded

    @property
    def duration_s(self) -> float:
        """Zero until it has completed."""
        if self.completion is None:
            return 0.0
        return (self.completion["time_ns"] - self.row["time_ns"]) / 1e9

    @property
    def peer(self) -> int | None:
        """A receive from any rank learns its peer when it completes."""
        if self.row["peer"] is None and self.completion:
            return self.completion["peer"]
        return self.row["peer"]

    @property
    def title(self) -> str:
        """As in "all_reduce #8 on group 0" or "send to rank 1"."""
        if not self.is_p2p:
            number = f" #{self.row['group_seq']}" if self.row["group_seq"] else ""
            return f"{self.op}{number} on group {self.group.name}"
        title = "send to" if self.op == "send" else "recv from"
        title += " any rank" if self.peer is None else f" rank {self.peer}"
        if self.row["tag"]:
            title += f" with tag {self.row['tag']}"
        return title

    @property
    def place(self) -> str:
        """The title, with the module, the source line and the thread."""
        return formatting.place(self.title, *self.origin)

    @property
    def origin(self) -> tuple[str | None, ...]:
        return self.row["module"], formatting.line(self.source), self.thread and f"on the thread {self.thread}"

    def unlink(self) -> None:
        """A call and its match hold each other. Left to the garbage collector, millions of them would pile up."""
        if self.is_settled and not self.after_stall:
            self.match = {}


# By rank, the calls that belong together.
Match = dict[int, CollectiveCall]


def first_step(*matches: Match | None) -> int:
    """The lowest step of any of these calls."""
    return min(call.step for match in matches if match for call in match.values())
