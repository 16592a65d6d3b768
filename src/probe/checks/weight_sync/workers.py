"""Names the processes behind weight logs."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from probe.storage.weights.entries import Holder
from probe.utils import formatting


class Worker(TypedDict):
    """A process, in evidence. `world` is None unless it is a rank of the run."""

    name: str
    world: str | None
    rank: int
    actor: str | None
    host: str
    pid: int


def name_of(holder: Holder) -> str:
    if holder.world is not None:
        return f"rank {holder.rank} of world {holder.world}"
    rank = f"rank {holder.rank}, " if holder.group else ""
    return f"{holder.actor or 'a worker'} ({rank}pid {holder.pid} on {holder.host})"


def names_of(holders: Sequence[Holder]) -> str:
    worlds = {holder.world for holder in holders}
    if len(worlds) == 1 and None not in worlds:
        return f"{formatting.ranks(holder.rank for holder in holders)} of world {holders[0].world}"
    return formatting.some(list(dict.fromkeys(map(name_of, holders))), limit=2)


def ranks_of(holders: Iterable[Holder]) -> list[int]:
    """Of those that are ranks of the run."""
    return sorted({holder.rank for holder in holders if holder.world is not None})


def evidence_of(holder: Holder) -> Worker:
    return Worker(
        name=name_of(holder), world=holder.world, rank=holder.rank, actor=holder.actor, host=holder.host, pid=holder.pid
    )
