"""Converts a dump to a run, one file at a time."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from probe.interop.msprobe import entries, files, monitor_files, replicas
from probe.interop.msprobe.calls import Calls
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.folders import Piece
from probe.interop.msprobe.rows import Measure, Rows, SavedTensor
from probe.storage import layout, manifest
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import parts
from probe.storage.remote.stores import Folder
from probe.storage.schema import Batch

TOOL = "msprobe"
MAX_SEGMENTS_PER_PART = 64
_LEVELS = {"L0": "module", "debug": "step"}
_TASKS = {"overflow_check": "overflow", "tensor": "tensor", "structure": "structure"}
_MAY_BE_EMPTY = ("overflow_check", "free_benchmark", "structure")


class Step(NamedTuple):
    header: dict[str, Any]
    listed: list[Entry]
    parents: dict[str, Any]
    stacks: dict[str, tuple[str, ...]]


def convert(
    dump: dict[int, list[Piece]],
    root: Path,
    measure: Measure,
    on_tensor: Callable[[Path, SavedTensor], None],
    on_progress: Callable[[int], None],
) -> None:
    """`on_tensor` gets each saved tensor with its place in the run, and `on_progress` the bytes of each piece."""
    manifest.create_run(Folder(root))
    declared, manifests, world_size = _replicas(dump), {}, max(dump) + 1
    steps = sorted({piece.step for pieces in dump.values() for piece in pieces})
    for number, pieces in dump.items():
        rank_files, rows = RankFiles(root, 0, layout.DEFAULT_WORLD, number), Rows(number, measure)
        header: dict[str, Any] = {}
        writer, num_segments = parts.PartWriter(rank_files, 0), 0
        for batch in _batches(rows, pieces, steps, max(dump) + 1, declared.get(number), header, on_progress):
            writer.add(batch)
            num_segments += 1
            while rows.saved:
                on_tensor(rank_files.keys.tensor(rows.saved[-1].seq), rows.saved.pop())
            if writer.num_segments == MAX_SEGMENTS_PER_PART:
                writer.finish()
                writer = parts.PartWriter(rank_files, num_segments)
        if writer.num_segments:
            writer.finish()
        world_size = min(max(world_size, rows.highest_rank + 1), manifest.MAX_WORLD_SIZE)
        manifests[rank_files] = _manifest(header, pieces, steps[0], num_segments)
    for rank_files, own in manifests.items():
        manifest.write_rank(rank_files, own.model_copy(update={"world_size": world_size}))


def _batches(
    rows: Rows,
    pieces: list[Piece],
    steps: list[int],
    world_size: int,
    declared: dict[str, object] | None,
    header: dict[str, Any],
    on_progress: Callable[[int], None],
) -> Iterator[Batch]:
    """A step that only other ranks have is there, and empty, so that all stay in line."""
    by_step = {piece.step: piece for piece in pieces}
    for number in steps:
        rows.step = max(rows.step, number)
        piece = by_step.get(number)
        if piece is None:
            rows.damage.append("the dump has this step of other ranks only")
        elif piece.is_monitor:
            for own_step, lines in monitor_files.steps_of(piece.files, rows.damage):
                rows.step = max(rows.step, own_step)
                monitor_files.add_step(rows, lines)
                yield _end_step(rows)
        else:
            if declared:
                rows.event("replicas", **declared)
            declared = None
            header |= _add_step(rows, piece, world_size)
        if piece is None or not piece.is_monitor or rows.damage:
            yield _end_step(rows)
        on_progress(piece.num_bytes if piece else 0)


def _end_step(rows: Rows) -> Batch:
    try:
        return rows.end_step()
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        rows.discard_step(f"a step holds values that no dump does ({type(error).__name__})")
        return rows.end_step()


def _add_step(rows: Rows, piece: Piece, world_size: int) -> dict[str, Any]:
    step = _read(piece, rows.damage)
    task, tensors = step.header.get("task"), piece.folder / "dump_tensor_data"
    rows.tensor_folder = tensors if tensors.is_dir() else None
    if not step.listed and task not in _MAY_BE_EMPTY and not rows.damage:
        rows.damage.append("its dump.json has no entry, as when the process was killed or no name matched")
    structure = (entries.parse(key, {}) for key in step.parents) if task == "structure" else ()
    listed = step.listed or [each for each in structure if each]
    Calls(rows, listed, step.parents, step.stacks, None if task == "overflow_check" else world_size).add_all()
    monitor_files.add_perturbations(rows, piece.folder / "free_benchmark.csv")
    return step.header


def _read(piece: Piece, damage: list[str]) -> Step:
    header: dict[str, Any] = {}
    listed = []
    for path in piece.files:
        content = files.read_json(path, damage)
        if _was_sorted(content):
            damage.append(f"{path} was saved with sorted keys, which loses the order of the calls. Get the original")
            continue
        data = content.pop("data", None)
        if not isinstance(data, dict) and not damage:
            damage.append(f"{path} has no object named data")
        header |= {key: value for key, value in content.items() if isinstance(value, str)}
        for key, value in data.items() if isinstance(data, dict) else ():
            if (entry := entries.parse(key, value)) is None:
                damage.append(f"{path} has an entry of an unknown kind: {key[:200]}")
            elif value is not None:
                listed.append(entry)
    stacks: dict[str, tuple[str, ...]] = {}
    for key, value in files.read_json(piece.folder / "stack.json", damage).items():
        # Later versions list each stack once, with the names that share it.
        is_grouped = type(value) is list and len(value) == 2 and type(value[0]) is type(value[1]) is list
        names, frames = value if is_grouped else ([key], value if type(value) is list else [])
        stacks |= dict.fromkeys(map(str, names), tuple(map(str, frames)))
    return Step(header, listed, files.read_json(piece.folder / "construct.json", damage), stacks)


def _was_sorted(content: dict[str, Any]) -> bool:
    """msprobe itself writes `task` first and `data` last."""
    data = content.get("data")
    has_order = "task" in content and isinstance(data, dict) and len(data) > 1
    return has_order and all(list(each) == sorted(each) for each in (content, content["data"]))


def _replicas(dump: dict[int, list[Piece]]) -> dict[int, dict[str, object]]:
    first, weights = min(pieces[0].step for pieces in dump.values()), {}
    for number, (piece, *_) in dump.items() if len(dump) > 1 else ():
        if piece.step == first and not piece.is_monitor:
            step = _read(piece, [])
            if step.header.get("level") == "L1":
                return {}
            frames = {frame for stack in step.stacks.values() for frame in stack}
            weights[number] = replicas.weights_of(step.listed, " ".join(frames))
    return replicas.declarations(weights)


def _manifest(header: dict[str, Any], pieces: list[Piece], first_step: int, num_segments: int) -> RankManifest:
    config: dict[str, Any] = {"first_step": first_step, "task": _TASKS.get(header.get("task", ""), "statistics")}
    config |= (
        {"level": "module", "monitors": {"every": 1}}
        if pieces[0].is_monitor
        else {"level": _LEVELS.get(header.get("level", ""), "op")}
    )
    ending = Ending(state="returned", time_ns=time.time_ns())
    origin: dict[str, Any] = {"imported_from": TOOL, "may_have_peers": pieces[0].names_rank}
    return RankManifest(world_size=1, config=config, num_segments=num_segments, ending=ending, **origin)
