"""Checks that tell what a reader of the verdict should know of a run, though nothing is wrong with it."""

from collections.abc import Collection, Iterator
from typing import TypedDict

from probe.analysis.check import Check
from probe.analysis.finding import Finding
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank import Rank
from probe.storage.events import KernelDump, Remark
from probe.utils import formatting

MAX_REMARKS = 3


class KernelDumpEvidence(TypedDict):
    """Of the kind `kernel_dump`."""

    path: str


class KernelDumps(Check):
    """Finds the kind `kernel_dump`, which says where the vendor's dumps are."""

    def __init__(self) -> None:
        self._count = 0
        # By rank, with its step.
        self._first: dict[int, tuple[int, KernelDump]] = {}

    def update(self, step: GlobalStep) -> None:
        for number, own in step.by_rank.items():
            for dump in own.events_of(KernelDump):
                self._count += 1
                self._first.setdefault(number, (own.number, dump))

    def provisional(self) -> Iterator[Finding]:
        if not self._first:
            return
        ranks = sorted(self._first)
        step, dump = self._first[ranks[0]]
        where = formatting.place(dump.name, dump.module)
        counted = formatting.count(self._count, "kernel dump")
        yield Finding.create(
            "kernel_dump",
            "info",
            f"{counted} on {formatting.ranks(ranks)}. The first, of {where}, is {dump.path}",
            step=step,
            ranks=ranks,
            where=where,
            evidence=KernelDumpEvidence(path=dump.path),
        )


class ImportLimits(Check):
    """Finds the kind `imported`, which says what another tool's files can't show."""

    def finish(self) -> Iterator[Finding]:
        ranks = self.world.ranks.values()
        remarks = []
        for rank in ranks:
            remarks += [event.message for _, event in rank.notices if isinstance(event, Remark)]
        headlines = list(dict.fromkeys(remarks))[:MAX_REMARKS]
        if tools := [rank.manifest.imported_from for rank in ranks if rank.manifest.imported_from]:
            headlines.append(f"{tools[0]}'s files can't show {'; '.join(_not_in_dumps(ranks))}")
        for headline in headlines:
            yield Finding.create("imported", "info", headline, where="dump")


def _not_in_dumps(ranks: Collection[Rank]) -> Iterator[str]:
    yield "a hang or a crash"
    yield "the collectives inside DDP, FSDP and DTensor"
    if any(rank.is_monitored for rank in ranks):
        return
    yield "what an update did"
    if len(ranks) > 1 and not any(map(_has_parameters, ranks)):
        yield "whether replicas agree (that needs level L0 or mix)"


def _has_parameters(rank: Rank) -> bool:
    return any(module["parameters"] for module in rank.modules.values())
