"""Records a real DDP job of 4 ranks with a fault on one, and makes the streams of any number of ranks from it."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import probe
from probe.analysis.aggregation.pieces import Body
from probe.analysis.aggregation.splitter import Splitter
from probe.analysis.ingest import rank_updates
from probe.storage import manifest
from probe.storage.layout import RankFiles
from probe.storage.parquet import parts
from probe.storage.remote.stores import Folder

NUM_RECORDED, FAULTY = 4, 3
FAULTS = ("overflow", "divergence")


def record(folder, num_steps, fault, level):
    """The deep Llama. The fault is in the last step but one."""
    import forked

    forked.PATIENCE_S += num_steps

    def train():
        import torch
        from jobs import llama, rank

        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 16}
        model = torch.nn.parallel.DistributedDataParallel(llama(**sizes), bucket_cap_mb=0.02)
        optimizer, layer = torch.optim.AdamW(model.parameters()), model.module.model.layers[9].mlp
        torch.manual_seed(rank())
        for step in range(num_steps):
            if (step, rank()) == (num_steps - 2, FAULTY):
                if fault == "overflow":
                    layer.act_fn.forward = torch.log
                else:
                    layer.up_proj.weight.data.view(torch.int32)[0, 0] ^= 1 << 12
            tokens = torch.randint(0, 64, (2, 8))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    if not folder.exists():
        forked.run_ranks(train, NUM_RECORDED, folder, level=level)
    return probe.open(folder)._stored


def culprit(num_ranks):
    return num_ranks * 2 // 3


def source_of(rank, num_ranks):
    return FAULTY if rank == culprit(num_ranks) else rank % FAULTY


def widened(batch, num_ranks):
    """With every group made one of all the ranks."""
    members, batch = list(range(num_ranks)), dict(batch)
    for table in batch.keys() & {"groups", "events"}:
        rows = batch[table].to_pylist()
        for row in rows:
            if table == "groups":
                row["members"] = members
            elif row["kind"] == "replicas":
                row["data"] = json.dumps(json.loads(row["data"]) | {"members": members})
        batch[table] = pa.Table.from_pylist(rows, batch[table].schema)
    return batch


def updates_by_step(rank, num_ranks):
    """One update a step, as a rank with steps of a quarter second or more packs them."""
    batches = [widened(segment.batch, num_ranks) for segment in rank.segments]
    names = {table for batch in batches for table in batch}
    whole = {table: pa.concat_tables(batch[table] for batch in batches if table in batch) for table in names}
    for step in whole["steps"]["step"].to_pylist():
        # A step's timings are known only in the next.
        batch = {
            table: rows.filter(pc.equal(rows["step"], step - (table == "timings"))) for table, rows in whole.items()
        }
        yield rank_updates.pack({table: rows.unify_dictionaries() for table, rows in batch.items() if rows.num_rows})


class Replay:
    """The pieces that `num_ranks` would send. Each has its own splitter, and batches of its own."""

    def __init__(self, run, num_ranks):
        self._sources = [updates_by_step(rank, num_ranks) for rank in run.ranks]
        self._splitters = [Splitter(rank) for rank in range(num_ranks)]
        self._manifest = run.ranks[0].manifest.model_copy(update={"world_size": num_ranks, "ending": manifest.Ending()})

    def next_step(self):
        """By rank."""
        updates = list(map(next, self._sources))
        running, self._manifest = self._manifest, None
        distinct = {}
        by_rank = []
        for rank, splitter in enumerate(self._splitters):
            update = _with_own_batches(updates[source_of(rank, len(self._splitters))], rank)
            pieces = [*(splitter.start(running) if running else ()), *splitter.add(update)]
            by_rank.append([_sharing_bytes(piece, distinct) for piece in pieces])
        return by_rank


def _with_own_batches(update, rank):
    steps = []
    for rows in update.steps:
        passes = rows.summary.passes
        calls = tuple(call._replace(inputs=call.inputs ^ rank << 40) for call in passes.calls)
        steps.append(replace(rows, summary=rows.summary._replace(passes=passes._replace(calls=calls))))
    return replace(update, steps=steps)


def _sharing_bytes(piece, distinct):
    shared, own, records = piece.body
    shared = tuple(distinct.setdefault(part, part) for part in shared)
    return piece._replace(body=Body(shared, own, distinct.setdefault(records, records)))


def store_as(run, num_ranks, root):
    """A stored run of `num_ranks`. Ranks with one source share their files, by hard links."""
    manifest.create_run(Folder(root))
    originals = {}
    for rank in range(num_ranks):
        source, files = run.ranks[source_of(rank, num_ranks)], RankFiles(root, 0, "default", rank)
        manifest.write_rank(files, source.manifest.model_copy(update={"world_size": num_ranks}))
        original = originals.setdefault(source.keys.rank, files)
        if original is files:
            writer = parts.PartWriter(files, 0)
            for segment in source.segments:
                writer.add(widened(segment.batch, num_ranks))
            writer.finish()
        for table in parts.TABLES if original is not files else ():
            if original.part(table, 0).exists():
                files.folder(table).mkdir(parents=True)
                os.link(original.part(table, 0), files.part(table, 0))
