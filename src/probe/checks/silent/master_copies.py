"""Tells a 16-bit copy that its master weight has left behind from one that only rounds its moves away."""

from probe.analysis.state.rank_step import RankStep
from probe.storage.schema import MASTER_SUFFIX

# Of a copy's largest value: two of bfloat16's last places, since the master is read one update later.
MAX_ROUNDING = 2.0**-6


def left_behind(step: RankStep, names: set[str]) -> set[str]:
    """Those whose master has values outside of their own range. A rank may hold only a part of a master."""
    copies = {record.name: record for record in step.having("role", "parameter") if record.name in names}
    stale = set()
    for master in step.having("role", "updated"):
        copy = copies.get(master.name.removesuffix(MASTER_SUFFIX))
        if copy is None or copy.min is None or master.min is None:
            continue
        margin = MAX_ROUNDING * max(abs(copy.min), abs(copy.max))
        if master.min < copy.min - margin or master.max > copy.max + margin:
            stale.add(copy.name)
    return stale
