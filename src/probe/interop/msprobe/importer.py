"""Converts a dump to a run, one file at a time."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from probe.interop.msprobe import entries, files, monitor_files, replicas
from probe.interop.msprobe.calls import Calls
from probe.interop.msprobe.entries import Entry
from probe.interop.msprobe.folders import StepFiles
from probe.interop.msprobe.rows import Measure, Rows, SavedTensor
from probe.storage import layout, manifest
from probe.storage.events import ReplicaDeclaration
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import parts
from probe.storage.remote.stores import Folder
from probe.storage.schema import Batch

TOOL = "msprobe"
MAX_SEGMENTS_PER_PART = 64
_LEVELS = {"L0": "module", "debug": "step"}
_TASKS = {"overflow_check": "overflow", "tensor": "tensor", "structure": "structure"}
# The tasks whose dump of a step may rightly have no entry.
_MAY_BE_EMPTY = ("overflow_check", "free_benchmark", "structure")

_OnTensor = Callable[[Path, SavedTensor], None]


class _StepContent(NamedTuple):
    """What one rank's JSON files of one step hold."""

    # The texts beside `data`, such as `task` and `level`.
    header: dict[str, Any]
    listed: list[Entry]
    # These two are by the key of an entry.
    parents: dict[str, Any]
    stacks: dict[str, tuple[str, ...]]


def convert(
    dump: dict[int, list[StepFiles]],
    root: Path,
    measure: Measure,
    on_tensor: _OnTensor,
    on_progress: Callable[[int], None],
) -> None:
    """Write a dump, as `folders.find` gives it, as a run in `root`.

    `on_tensor` gets each saved tensor with its place in the run, and `on_progress` the number of bytes just read.
    """
    manifest.create_run(Folder(root))
    declarations = _infer_replicas(dump)
    steps = sorted({step_files.step for step_files in itertools.chain(*dump.values())})
    num_dumped_ranks = max(dump) + 1
    world_size = num_dumped_ranks
    manifests = {}
    for rank, own_files in dump.items():
        rank_files = RankFiles(root, 0, layout.DEFAULT_WORLD, rank)
        rows = Rows(rank, measure)
        reader = _RankReader(rows, own_files, num_dumped_ranks, declarations.get(rank))
        num_segments = _write_parts(rank_files, reader.batches(steps, on_progress), rows.saved, on_tensor)
        # Its groups and meshes may name ranks that were not dumped.
        world_size = min(max(world_size, rows.highest_rank + 1), manifest.MAX_WORLD_SIZE)
        manifests[rank_files] = _manifest(reader.header, own_files[0], steps[0], num_segments)
    for rank_files, own in manifests.items():
        manifest.write_rank(rank_files, own.model_copy(update={"world_size": world_size}))


def _write_parts(
    rank_files: RankFiles, batches: Iterator[Batch], saved: list[SavedTensor], on_tensor: _OnTensor
) -> int:
    """Write each batch as a segment, and hand on the tensors that it added to `saved`. Returns the segments' count."""
    writer = parts.PartWriter(rank_files, 0)
    num_segments = 0
    for batch in batches:
        writer.add(batch)
        num_segments += 1
        while saved:
            tensor = saved.pop()
            on_tensor(rank_files.keys.tensor(tensor.seq), tensor)
        if writer.num_segments == MAX_SEGMENTS_PER_PART:
            writer.finish()
            writer = parts.PartWriter(rank_files, num_segments)
    if writer.num_segments:
        writer.finish()
    return num_segments


class _RankReader:
    """Turns one rank's files into a batch of rows for each step."""

    def __init__(
        self, rows: Rows, own_files: list[StepFiles], world_size: int, declaration: ReplicaDeclaration | None
    ) -> None:
        self.header: dict[str, Any] = {}
        self._rows = rows
        self._files_by_step = {step_files.step: step_files for step_files in own_files}
        self._world_size = world_size
        self._pending_declaration = declaration

    def batches(self, steps: list[int], on_progress: Callable[[int], None]) -> Iterator[Batch]:
        """A step that only other ranks have is there, and empty, so that the ranks stay aligned."""
        rows = self._rows
        for step in steps:
            rows.step = max(rows.step, step)
            step_files = self._files_by_step.get(step)
            if step_files is None:
                rows.damage.append("the dump has this step of other ranks only")
                yield self._end_step()
                continue
            if step_files.is_monitor:
                yield from self._monitor_batches(step_files)
            else:
                self._add_step(step_files)
                yield self._end_step()
            on_progress(step_files.num_bytes)

    def _monitor_batches(self, step_files: StepFiles) -> Iterator[Batch]:
        rows = self._rows
        for step, lines in monitor_files.steps_of(step_files.files, rows.damage):
            rows.step = max(rows.step, step)
            monitor_files.add_step(rows, lines)
            yield self._end_step()
        if rows.damage:
            yield self._end_step()

    def _add_step(self, step_files: StepFiles) -> None:
        rows = self._rows
        if self._pending_declaration:
            rows.event(self._pending_declaration)
            self._pending_declaration = None
        content = _read_step(step_files, rows.damage)
        self.header |= content.header
        task = content.header.get("task")
        tensor_folder = step_files.folder / "dump_tensor_data"
        rows.tensor_folder = tensor_folder if tensor_folder.is_dir() else None
        listed = content.listed
        if not listed and task not in _MAY_BE_EMPTY and not rows.damage:
            rows.damage.append("its dump.json has no entry, as when the process was killed or no name matched")
        if not listed and task == "structure":
            # This task names its calls only in `construct.json`.
            for key in content.parents:
                if entry := entries.parse(key, {}):
                    listed.append(entry)
        world_size = None if task == "overflow_check" else self._world_size
        Calls(rows, listed, content.parents, content.stacks, world_size).add_all()
        monitor_files.add_perturbations(rows, step_files.folder / "free_benchmark.csv")

    def _end_step(self) -> Batch:
        try:
            return self._rows.end_step()
        except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
            self._rows.discard_step(f"a step holds values that no dump does ({type(error).__name__})")
            return self._rows.end_step()


def _read_step(step_files: StepFiles, damage: list[str]) -> _StepContent:
    header: dict[str, Any] = {}
    listed = []
    for path in step_files.files:
        content = files.read_json(path, damage)
        if _was_sorted(content):
            damage.append(f"{path} was saved with sorted keys, which loses the order of the calls. Get the original")
            continue
        data = content.pop("data", None)
        header |= {key: value for key, value in content.items() if isinstance(value, str)}
        if isinstance(data, dict):
            listed += _parse_entries(data, path, damage)
        elif not damage:
            damage.append(f"{path} has no object named data")
    stacks = _read_stacks(step_files.folder / "stack.json", damage)
    parents = files.read_json(step_files.folder / "construct.json", damage)
    return _StepContent(header, listed, parents, stacks)


def _parse_entries(data: dict[str, Any], path: Path, damage: list[str]) -> list[Entry]:
    listed = []
    for key, value in data.items():
        entry = entries.parse(key, value)
        if entry is None:
            damage.append(f"{path} has an entry of an unknown kind: {key[:200]}")
        elif value is not None:
            listed.append(entry)
    return listed


def _read_stacks(path: Path, damage: list[str]) -> dict[str, tuple[str, ...]]:
    stacks: dict[str, tuple[str, ...]] = {}
    for key, value in files.read_json(path, damage).items():
        if type(value) is not list:
            stacks[key] = ()
        elif len(value) == 2 and type(value[0]) is list and type(value[1]) is list:
            # Later versions list each stack once, with the keys that share it.
            keys, frames = value
            stacks |= dict.fromkeys(map(str, keys), tuple(map(str, frames)))
        else:
            stacks[key] = tuple(map(str, value))
    return stacks


def _was_sorted(content: dict[str, Any]) -> bool:
    """msprobe itself writes `task` first and `data` last."""
    data = content.get("data")
    if "task" not in content or not isinstance(data, dict) or len(data) <= 1:
        return False
    return list(content) == sorted(content) and list(data) == sorted(data)


def _infer_replicas(dump: dict[int, list[StepFiles]]) -> dict[int, ReplicaDeclaration]:
    """By rank, from the weights in the dump's first step."""
    if len(dump) <= 1:
        return {}
    first_step = min(own_files[0].step for own_files in dump.values())
    weights = {}
    for rank, own_files in dump.items():
        first = own_files[0]
        if first.step != first_step or first.is_monitor:
            continue
        content = _read_step(first, [])
        if content.header.get("level") == "L1":
            return {}  # it has no modules, and so no weights
        frames = set().union(*content.stacks.values())
        weights[rank] = replicas.weights_of(content.listed, " ".join(frames))
    return replicas.declarations(weights)


def _manifest(header: dict[str, Any], first: StepFiles, first_step: int, num_segments: int) -> RankManifest:
    config: dict[str, Any] = {"first_step": first_step, "task": _TASKS.get(header.get("task", ""), "statistics")}
    if first.is_monitor:
        config |= {"level": "module", "monitors": {"every": 1}}
    else:
        config["level"] = _LEVELS.get(header.get("level", ""), "op")
    return RankManifest(
        world_size=1,
        config=config,
        num_segments=num_segments,
        ending=Ending(state="returned", time_ns=time.time_ns()),
        imported_from=TOOL,
        may_have_peers=first.names_rank,
    )
