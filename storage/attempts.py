"""Which attempt and world a rank belongs to. Ranks decide alone, and a restart must never mix with what came before."""

import contextlib
import hashlib
import itertools
import json
import re
import time
from pathlib import Path
from typing import NamedTuple

from probe.storage import layout, manifest, processes
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest
from probe.storage.remote.stores import Store
from probe.utils.errors import DamagedFileError

# Whether a world is over is judged by this many of its ranks.
NUM_WITNESSES = 4
# Clocks differ, and a process's start is known only to a tick.
_MARGIN_NS = 20_000_000


class Origin(NamedTuple):
    """What a rank knows of where it comes from."""

    # Common to the ranks of one world, and perhaps to their restarts.
    group: str
    # Common to the worlds of one job, where that is known.
    job: str | None
    world: str
    # Whether another group of the job that wants this name is a world of its own, rather than a restart.
    may_be_renamed: bool


def attempts(store: Store) -> list[int]:
    return layout.numbers(store.names(Path("manifest")), "attempt=", "")


def worlds(store: Store, attempt: int) -> list[str]:
    names = (re.fullmatch(f"world=({layout.WORLD_NAME})", name) for name in store.names(layout.attempt_folder(attempt)))
    return [found[1] for found in names if found]


def ranks(store: Store, attempt: int, world: str) -> list[RankFiles]:
    numbers = layout.numbers(store.names(layout.world_folder(attempt, world)), "rank=", ".json")
    return [RankFiles(Path(), attempt, world, number) for number in numbers if number < manifest.MAX_WORLD_SIZE]


def join(store: Store, origin: Origin, rank: int, own: RankManifest) -> tuple[int, str]:
    """Put a rank's manifest into the latest attempt if it belongs there, or else into the next."""
    manifest.create_run(store)
    claim = {"group": _digest(origin.group), "job": origin.job and _digest(origin.job)}
    latest = max(attempts(store), default=0)
    for attempt in itertools.count(latest):
        world = _find_world(store, attempt, origin, claim)
        if world and store.create(RankFiles(Path(), attempt, world, rank).manifest, own.encode()):
            return attempt, world
    raise AssertionError


def _find_world(store: Store, attempt: int, origin: Origin, claim: dict[str, str | None]) -> str | None:
    claims = {world: _claim_of(store, attempt, world) for world in worlds(store, attempt)}
    others = {world: found for world, found in claims.items() if found is not None and world != origin.world}
    is_same_job = claim["job"] is not None and any(found.get("job") == claim["job"] for found in others.values())
    if others and not is_same_job and all(_has_ended(store, attempt, world) for world in others):
        return None
    for number in itertools.count(1):
        world = origin.world if number == 1 else f"{origin.world}-{number}"
        store.create(layout.world_folder(attempt, world) / layout.CLAIM_NAME, json.dumps(claim).encode())
        found = _claim_of(store, attempt, world) or {}
        if found == claim:
            return None if _was_over_before_us(store, attempt, world) else world
        is_beside = origin.may_be_renamed and claim["job"] is not None and found.get("job") == claim["job"]
        if not is_beside or (_has_ended(store, attempt, world) and claim not in claims.values()):
            return None
    raise AssertionError


def _claim_of(store: Store, attempt: int, world: str) -> dict[str, object] | None:
    key = layout.world_folder(attempt, world) / layout.CLAIM_NAME
    try:
        return manifest.read_json(store, key)
    except DamagedFileError:
        return {} if ranks(store, attempt, world) else None


def _witnesses(store: Store, attempt: int, world: str) -> list[RankManifest]:
    found = []
    for files in ranks(store, attempt, world)[:NUM_WITNESSES]:
        with contextlib.suppress(DamagedFileError):
            found.append(manifest.read_rank(store, files))
    return found


def _has_ended(store: Store, attempt: int, world: str) -> bool:
    return any(_was_gone_at(each, time.time_ns()) for each in _witnesses(store, attempt, world))


def _was_over_before_us(store: Store, attempt: int, world: str) -> bool:
    """A job may fail before all its ranks have joined, and its restart must not fill their places."""
    started_ns = processes.start_time_ns() - _MARGIN_NS
    return any(_was_gone_at(each, started_ns) for each in _witnesses(store, attempt, world))


def _was_gone_at(rank: RankManifest, time_ns: int) -> bool:
    if rank.ending.state != "running":
        return rank.last_sign_ns < time_ns
    is_alive = rank.process_is_alive()
    return not is_alive and rank.alive_ns + (is_alive is None) * manifest.SILENT_AFTER_S * 1e9 < time_ns


def _digest(text: str) -> str:
    """The text is made of environment variables, which are not for the manifest."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
