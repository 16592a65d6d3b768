"""Small runs that are written through the journal, with no training."""

import io
import time

import numpy as np

from probe.storage import attempts, manifest
from probe.storage.journal import frames
from probe.storage.journal.writer import Journal
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import compactor
from probe.storage.remote.stores import Folder
from probe.storage.schema import PHASES

SIGNALS = ["activations", "modules"]
_FORWARD = PHASES.index("forward")


def write_run(root, *, num_ranks=1, losses=(3.0, 2.0, 1.0), compact=True):
    """A finished, healthy run with a step for each loss. Returns each rank's files."""
    all_files = []
    for rank in range(num_ranks):
        own = RankManifest(world_size=num_ranks, alive_ns=time.time_ns())
        attempt, world = attempts.join(Folder(root), attempts.Origin("group", None, "default", False), rank, own)
        all_files.append(RankFiles(root, attempt, world, rank))
    for files in all_files:
        journal = Journal()
        journal.open(files)
        journal.row("groups", group="0", members=list(range(num_ranks)))
        journal.row("modules", name="Net", type="Net", parameters=[])
        journal.row("stacks", stack=1, source="train.py:1", frames=["train.py:1 in train"])
        for step, loss in enumerate(losses):
            write_step(journal, step, loss)
        journal.close()
        ending = Ending(state="returned", time_ns=time.time_ns())
        written = {"num_segments": journal.segment, "is_journal_ended": journal.is_ended}
        manifest.write_rank(files, RankManifest(world_size=num_ranks, ending=ending, **written))
        if compact:
            compactor.compact_remaining(files)
    return all_files


def frame_starts(content):
    """The lengths at which a cut leaves only whole frames."""
    file = io.BytesIO(content)
    return [0, *(file.tell() for _ in frames.read(file))][:-1]


def write_step(journal, step, loss):
    """One call with one record, an all-reduce, and the scalar `loss`."""
    call = journal.next_seq()
    site = journal.sites["module", "Net", "Net"]
    journal.calls.append(frames.CALL.pack(call, -1, -1, site, 1, 0, 0, _FORWARD))
    record = np.zeros(1, frames.RECORD_DTYPE)
    record["seq"] = journal.next_seq()
    record["call"] = call
    record["site"] = site
    record["port"] = journal.ports["output", ""]
    record["layout"] = journal.layouts["float32", (1,), "cpu", None, False, None]
    record["phase"] = _FORWARD
    record["hash"] = step + 1
    for statistic in ("min", "max", "mean", "norm"):
        record[statistic] = 1.0
    journal.records.append(record.tobytes())
    now_ns = time.time_ns()
    collective = journal.row(
        "collectives", time_ns=now_ns, op="all_reduce", group="0", group_seq=step + 1, input_numels=[1], stack=1
    )
    journal.row("completions", time_ns=now_ns, call=collective)
    journal.row("scalars", time_ns=now_ns, name="loss", value=loss)
    journal.row("coverage", signals=SIGNALS)
    journal.end_step(journal.next_seq(), step, time_ns=now_ns, ended_by="update")
    journal.flush(may_roll=True)
