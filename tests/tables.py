"""Ranks written straight as tables, for what depends on time."""

import pyarrow as pa

from probe.analysis.diagnosis import Diagnosis
from probe.analysis.parcels import pack
from probe.storage.manifest import Ending, RankManifest
from probe.storage.schema import TABLES


def diagnose(ranks):
    diagnosis = Diagnosis()
    for number, rows in enumerate(ranks):
        diagnosis.describe(number, RankManifest(world_size=len(ranks), ending=Ending(state="returned")))
        diagnosis.add(number, pack({table: pa.Table.from_pylist(rows[table], TABLES[table]) for table in rows}))
        diagnosis.exhaust(number)
    return diagnosis.findings()


def timed_all_reduces(delay_s, num_ranks=4, num_steps=12):
    """One all-reduce in each step of a second. Each rank's clock is off by another hour."""
    ranks = []
    for number in range(num_ranks):
        rows = {"groups": [{"step": 0, "seq": 0, "group": "0", "members": list(range(num_ranks))}]}
        rows |= {"collectives": [], "completions": [], "steps": []}
        for step in range(num_steps):
            start_s, seq = 3600 * number + step, 3 * step + 1
            done_s = start_s + max(delay_s(each, step) for each in range(num_ranks)) + 0.001
            call = {"op": "all_reduce", "group": "0", "group_seq": step + 1, "input_numels": [1]}
            rows["collectives"].append(
                {"step": step, "seq": seq, "time_ns": int(1e9 * (start_s + delay_s(number, step))), **call}
            )
            rows["completions"].append({"step": step, "seq": seq + 1, "time_ns": int(1e9 * done_s), "call": seq})
            rows["steps"].append(
                {"step": step, "seq": seq + 2, "time_ns": int(1e9 * (start_s + 1)), "ended_by": "update"}
            )
        ranks.append(rows)
    return ranks
