"""Reads one attempt of a finished, crashed or running run, and writes nothing into it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import pydantic

from probe.storage import attempts, fatal_errors, layout, manifest, orders
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.reader import liveness
from probe.storage.reader.segments import Segments
from probe.storage.remote.stores import Folder, Store
from probe.utils.errors import DamagedFileError, ProbeError

_NUM_THREADS = 16


@dataclass
class StoredRank:
    """One rank of a stored run: its manifest, and the way to its rows."""

    # The run, and this host's spool for it if there is one.
    stores: list[Store]
    keys: RankFiles
    manifest: RankManifest
    # If so, `manifest` is a blank one, and how the rank has ended is unknown.
    is_manifest_damaged: bool = False

    @property
    def is_running(self) -> bool:
        return self.manifest.ending.state == "running" and not self.is_manifest_damaged

    @cached_property
    def segments(self) -> Segments:
        is_finished = self.manifest.ending.state != "running" and bool(self.manifest.ending.time_ns)
        return Segments(
            self.stores,
            self.keys,
            is_finished=is_finished,
            expected=self.manifest.num_segments or 0,
            is_journal_ended=self.manifest.is_journal_ended,
        )


class StoredRun:
    """One attempt of a run, by default the latest. Manifests are read at once, and rows on demand.

    What can't be read is described in `damage`. With `may_be_unreachable`, so is a store that fails altogether.
    """

    def __init__(self, store: Store, attempt: int | None = None, *, may_be_unreachable: bool = False) -> None:
        self.store = store
        self.attempt = 0
        self.attempts: list[int] = []
        self.worlds: dict[str, list[StoredRank]] = {}
        self.damage: list[str] = []
        try:
            self._open(attempt)
        except OSError as error:
            problem = f"can't read {store}: {str(error).rstrip('.')}"
            if not may_be_unreachable:
                raise ProbeError(f"{problem}. Check its address, and your right to read it.") from None
            self.damage.append(problem)
        self.ranks: list[StoredRank] = []
        for ranks in self.worlds.values():
            self.ranks += ranks

    def _open(self, attempt: int | None) -> None:
        store = self.store
        self.attempts = attempts.attempts(store)
        try:
            manifest.check_run(store)
        except DamagedFileError as error:
            if not self.attempts:
                raise
            self.damage.append(str(error).partition(". Give ")[0])
        if attempt is None:
            attempt = max(self.attempts, default=0)
        elif attempt not in self.attempts:
            raise ProbeError(f"{store} has no attempt {attempt}. It has: {', '.join(map(str, self.attempts))}.")
        self.attempt = attempt
        self.worlds = {name: self._open_world(name) for name in attempts.worlds(store, attempt)}
        for name, ranks in self.worlds.items():
            if not ranks:
                self.damage.append(f"no rank of world {name} has recorded anything")
        if not self.worlds:
            self.damage.append("no rank has recorded anything")

    def _open_world(self, name: str) -> list[StoredRank]:
        listed = attempts.ranks(self.store, self.attempt, name)
        if isinstance(self.store, Folder):
            ranks = list(map(self._open_rank, listed))
        else:
            with ThreadPoolExecutor(_NUM_THREADS) as pool:
                ranks = list(pool.map(self._open_rank, listed))
        by_number = {rank.keys.rank: rank for rank in ranks}
        manifests = {number: rank.manifest for number, rank in by_number.items()}
        spooled = {number for number, rank in by_number.items() if len(rank.stores) > 1}
        liveness.infer_endings(
            manifests, lambda number: _logged_ending(by_number[number]), spooled, lambda: self._was_told_to_stop(name)
        )
        return ranks

    def _was_told_to_stop(self, world: str) -> bool:
        last = orders.read(self.store, self.attempt, world)
        return last is not None and last.stop is not None

    def _open_rank(self, keys: RankFiles) -> StoredRank:
        stores = [self.store]
        try:
            own = manifest.read_rank(self.store, keys)
            if own.ending.state == "running":
                stores += self._local_spools(own, keys)
                if len(stores) > 1 or own.process_is_alive() is False:
                    own = _latest_manifest(stores, keys)  # it may have ended properly since the first read
        except DamagedFileError as error:
            self.damage.append(str(error))
            return StoredRank(stores, keys, RankManifest(world_size=keys.rank + 1), is_manifest_damaged=True)
        return StoredRank(stores, keys, own)

    def _local_spools(self, own: RankManifest, keys: RankFiles) -> list[Store]:
        """The rank's spool, if it has one and that is on this host."""
        if own.spool:
            spool = Folder(self.store.spool(PurePosixPath(own.spool).name))
            if spool.exists(keys.manifest):
                return [spool]
        return []


def _latest_manifest(stores: list[Store], keys: RankFiles) -> RankManifest:
    """An ending in the spool may not have reached the run yet."""
    run, *spools = stores
    for spool in spools:
        with contextlib.suppress(DamagedFileError):
            spooled = manifest.read_rank(spool, keys)
            if spooled.ending.state != "running":
                return spooled
    return manifest.read_rank(run, keys)


def _logged_ending(rank: StoredRank) -> Ending | None:
    fatal = _read_log(rank, layout.FATAL_ERROR)
    if fatal:
        return fatal_errors.fatal_ending(fatal)
    with contextlib.suppress(pydantic.ValidationError):
        return Ending.model_validate_json(_read_log(rank, layout.IDLE) or "")
    if terminated := _read_log(rank, layout.TERMINATED):
        return fatal_errors.ending_by("SIGTERM", terminated)
    return None if fatal is None else fatal_errors.ending_by("SIGKILL", "")


def _read_log(rank: StoredRank, name: str) -> str | None:
    for store in reversed(rank.stores):
        with contextlib.suppress(OSError, DamagedFileError), store.open(rank.keys.log(name)) as file:
            return file.read(fatal_errors.MAX_BYTES).decode(errors="replace")
    return None
