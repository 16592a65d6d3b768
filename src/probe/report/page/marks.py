"""Where on a world's charts a finding belongs: its cells, and its name in the tree of modules."""

import re
from collections.abc import Set
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np

from probe.analysis.finding import Finding
from probe.report import evidence
from probe.report.overview.world import Overview


class Mark(NamedTuple):
    """As the page's scripts read it."""

    kind: str
    step: int
    # The culprits. A finding on all ranks has none.
    ranks: list[int]
    # Of the heat map.
    rows: list[int]
    # In the tree: where it began, and whose curves show that. Level `auto` records only the block around the origin.
    origin: str | None
    module: str | None
    where: str

    def choice(self, world_index: int) -> str:
        """The part of the page's address that selects it."""
        values = {"rank": next(iter(self.ranks), ""), "step": self.step, "module": self.module or ""}
        suffix = f".{world_index}" if world_index else ""
        return urlencode({name + suffix: value for name, value in values.items()}, errors="backslashreplace")


def of_finding(finding: Finding, overview: Overview, all_ranks: Set[int]) -> Mark | None:
    """None if it has no step."""
    if finding.step is None:
        return None
    ranks = [rank for rank in finding.ranks if rank in all_ranks]
    rows = np.unique(overview.rows.cells(np.array(ranks or list(all_ranks), np.int64))).tolist()
    if len(all_ranks) > 1 and set(ranks) == all_ranks:
        ranks = []
    names = {key.name for key in overview.modules.keys}
    known = evidence.parse(finding.evidence).known
    named = [_longest_in(finding.where, names), *known.parameters[:1], *known.names[:1]]
    recorded = [known.birth.name, known.birth.module] if known.birth else []
    replayed = known.replay["module"] if known.replay else None
    origin = _first_among([replayed, *named, *recorded], names)
    module = _first_among([*recorded, origin], names)
    return Mark(finding.kind, finding.step, ranks, rows, origin, module, finding.where)


def _first_among(candidates: list[str | None], names: Set[str]) -> str | None:
    return next((name for name in candidates if name in names), None)


def _longest_in(place: str, names: Set[str]) -> str | None:
    """As a whole name: `layers.1` is not in `layers.12`."""
    found = [name for name in names if name in place and re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", place)]
    return max(found, key=len, default=None)
