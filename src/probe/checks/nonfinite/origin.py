"""Where a non-finite value first appeared."""

from dataclasses import dataclass, field
from typing import Literal

from probe.analysis.state.rank import Rank
from probe.analysis.state.records import Record

OriginKind = Literal[
    # Made by the record's own call.
    "call",
    # Made by unrecorded code before it.
    "code",
    # Found in a parameter or a buffer.
    "stored",
    # Made by adding up the ranks' finite values.
    "reduction",
    # Made on ranks that recorded nothing.
    "unseen",
]

STORED_ROLES = ("initial", "parameter", "weight", "buffer")
_RESULT_ROLES = ("output", "updated", "state", "grad_input", "local_grad")


@dataclass
class Origin:
    """The first non-finite record behind some damage, and the ranks to blame for it."""

    kind: OriginKind
    ranks: list[int]
    # From that record to the damage.
    path: list[Record] = field(default_factory=list)

    @property
    def record(self) -> Record:
        return self.path[0]


def origin_kind(record: Record) -> OriginKind:
    """Of a record that no earlier one explains."""
    return "call" if record.role in _RESULT_ROLES else "code"


def is_of_cheap_tier(record: Record, rank: Rank) -> bool:
    """Whether level `auto` has recorded only the blocks of its step."""
    step = rank.step(record.step)
    return rank.config.get("level") == "auto" and step is not None and "modules" not in step.signals


def may_lack_inputs(record: Record, rank: Rank) -> bool:
    """A block's input is read only if it has not been read before, as another block's output."""
    is_of_block = record.kind == "module" and record.role == "output" and "." in record.name
    return is_of_block and is_of_cheap_tier(record, rank)
