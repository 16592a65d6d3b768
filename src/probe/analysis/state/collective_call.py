"""Process groups, and the calls that ranks make on them."""

from dataclasses import dataclass, field
from functools import cached_property

from probe.analysis.ingest.rank_updates import Row
from probe.storage.schema import P2P_OPS
from probe.utils import formatting


@dataclass(frozen=True, eq=False)
class Group:
    """All ranks share one object for each group."""

    name: str
    members: tuple[int, ...]

    @cached_property
    def member_set(self) -> frozenset[int]:
        return frozenset(self.members)


@dataclass(eq=False, slots=True)
class CollectiveCall:
    """One rank's call of a collective, a send or a receive."""

    rank: int
    row: Row
    group: Group
    source: str | None
    # Whether the rank has never made this call with these sizes, or after the one before it.
    is_novel: bool
    after_stall: Row | None
    completion: Row | None = None
    blocked_s: float = 0.0
    # The calls of all ranks that belong together, this one included.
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
    def peer(self) -> int | None:
        return self.row["peer"] if self.row["peer"] is not None or not self.completion else self.completion["peer"]

    @property
    def title(self) -> str:
        if self.op in P2P_OPS:
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            tag = f" with tag {self.row['tag']}" if self.row["tag"] else ""
            return f"{self.op} {'to' if self.op == 'send' else 'from'} {peer}{tag}"
        number = f" #{self.row['group_seq']}" if self.row["group_seq"] else ""
        return f"{self.op}{number} on group {self.group.name}"

    @property
    def place(self) -> str:
        return formatting.place(self.title, self.row["module"], formatting.line(self.source))

    def unlink(self) -> None:
        """A call and its match hold each other. Left to the garbage collector, millions of them would pile up."""
        is_whole = len(self.match) == (2 if self.op in P2P_OPS else len(self.group.members))
        if is_whole and self.completion and not self.completion["error"] and not self.after_stall:
            self.match = {}
