"""Ranks written straight as tables, for what depends on time or needs many rows."""

import numpy as np
import pyarrow as pa
from run_builder import RunBuilder


def diagnose(ranks):
    """The findings of ranks that have returned. Each is given as its rows, by table."""
    job = RunBuilder(len(ranks))
    for rank, rows in zip(job.ranks, ranks, strict=True):
        rank.rows = rows
    return job.open().findings


def timed_all_reduces(delay_s, num_ranks=4, num_steps=12):
    """One all-reduce in each step of a second. Each rank's clock is off by another hour."""
    ranks = []
    for number in range(num_ranks):
        rows = {"groups": [{"step": 0, "seq": 0, "group": "0", "members": list(range(num_ranks))}]}
        rows |= {"collectives": [], "completions": [], "steps": []}
        for step in range(num_steps):
            start_s, seq = 3600 * number + step, 3 * step + 1
            done_s = start_s + max(delay_s(peer, step) for peer in range(num_ranks)) + 0.001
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


def noisy_batch(rank, steps, names, odd=None):
    """Every name's output and gradient at every step. `odd` is a rank, a step and a factor for the last name."""
    chance, count = np.random.default_rng(rank), len(steps) * len(names) * 2
    step_of, values = np.repeat(steps, len(names) * 2), chance.lognormal(0, 0.1, count)
    name_of, is_gradient = np.tile(np.repeat(np.arange(len(names)), 2), len(steps)), np.arange(count) % 2
    if odd and odd[0] == rank:
        values[(step_of == odd[1]) & (name_of == len(names) - 1)] *= odd[2]

    def encoded(indices, texts):
        return pa.DictionaryArray.from_arrays(indices.astype("int32"), texts)

    zeros = np.zeros(count, int)
    records = {"step": step_of, "name": encoded(name_of, names), "placement": pa.nulls(count, pa.int64())}
    records |= {"kind": encoded(is_gradient, ["module", "parameter"]), "role": encoded(is_gradient, ["output", "grad"])}
    records |= {"min": -values, "max": values, "mean": values, "norm": values, "hash": zeros.astype("uint64")}
    records |= {"microbatch": zeros, "slot": encoded(zeros, [""]), "unread": pa.nulls(count, pa.string())}
    records |= {"num_nan": np.isnan(values).astype(int), "num_inf": zeros, "num_neg_inf": zeros}
    ends = {"step": steps, "time_ns": (1e9 * (1 + steps + chance.random(len(steps)) / 10)).astype(int)}
    return {"records": pa.table(records), "steps": pa.table(ends)}
