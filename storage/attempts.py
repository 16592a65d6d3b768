"""Decides which attempt and world of a run a rank belongs to.

An attempt is one start of the job, and a world is one group of ranks in it. Ranks decide without talking to each other,
and a restart must never mix with what came before. So the first rank of a world stores a claim (`group.json`), and each
later rank compares that with its own.
"""

import contextlib
import hashlib
import itertools
import json
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from probe.storage import layout, manifest, processes
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest
from probe.storage.remote.stores import Store
from probe.utils.errors import DamagedFileError

# Whether a world has ended is judged by this many of its ranks.
NUM_SAMPLED_RANKS = 4
# Clocks differ, and a process's start is known only to a tick.
_MARGIN_NS = 20_000_000

# The content of `group.json`: digests of an `Origin`'s `group` and `job`.
_Claim = dict[str, Any]


class Origin(NamedTuple):
    """What a rank knows of the job and the group of ranks that it was started in."""

    # Common to the ranks of one world, and perhaps to their restarts.
    group: str
    # Common to the worlds of one job, where that is known.
    job: str | None
    world: str
    # Whether another group of the job that wants this name is a world of its own, rather than a restart.
    may_be_renamed: bool


def attempts(store: Store) -> list[int]:
    """The numbers of a run's attempts, in order."""
    return layout.numbers(store.names(Path("manifest")), "attempt=", "")


def worlds(store: Store, attempt: int) -> list[str]:
    """The names of an attempt's worlds."""
    names = []
    for folder in store.names(layout.attempt_folder(attempt)):
        if match := re.fullmatch(f"world=({layout.WORLD_NAME})", folder):
            names.append(match[1])
    return names


def ranks(store: Store, attempt: int, world: str) -> list[RankFiles]:
    """The ranks of a world that have a manifest. Their paths are relative to the run."""
    numbers = layout.numbers(store.names(layout.world_folder(attempt, world)), "rank=", ".json")
    return [RankFiles(Path(), attempt, world, number) for number in numbers if number < manifest.MAX_WORLD_SIZE]


def join(store: Store, origin: Origin, rank: int, own: RankManifest) -> tuple[int, str]:
    """Put a rank's manifest into the latest attempt if it belongs there, or else into the next.

    Returns the attempt and the world. Raises OSError if the store does not keep what is written to it.
    """
    if not manifest.create_run(store):
        manifest.upgrade_run(store)
    claim = {"group": _digest(origin.group), "job": origin.job and _digest(origin.job)}
    attempt = max(attempts(store), default=0)
    while True:
        world = _find_world(store, attempt, origin, claim)
        if world and store.create(RankFiles(Path(), attempt, world, rank).manifest, own.encode()):
            return attempt, world
        # Only an attempt that others have taken is passed over, so this ends.
        if attempt not in attempts(store):
            raise OSError(f"{layout.attempt_folder(attempt)} can't be created")
        attempt += 1


def last_sign_ns(store: Store, attempt: int | None = None) -> int:
    """The last time at which a rank of this attempt, or of the latest, is known to have been alive, or 0."""
    if attempt is None:
        attempt = max(attempts(store), default=0)
    times_ns = [0]
    for world in worlds(store, attempt):
        times_ns += [rank.last_sign_ns for rank in _sample_manifests(store, attempt, world)]
    return max(times_ns)


def is_running(store: Store) -> bool:
    """Whether some world of the latest attempt has not ended."""
    attempt = max(attempts(store), default=0)
    return any(not _has_ended(store, attempt, world) for world in worlds(store, attempt))


def _find_world(store: Store, attempt: int, origin: Origin, claim: _Claim) -> str | None:
    """The rank's world in this attempt, or None if the rank belongs to a later attempt."""
    claims = {world: _read_claim(store, attempt, world) for world in worlds(store, attempt)}
    if _holds_another_finished_job(store, attempt, claims, origin, claim):
        return None
    world = origin.world
    suffixes = itertools.count(2)
    while True:
        stored_claim = _claim_world(store, attempt, world, claim)
        if stored_claim == claim:
            if _ended_before_this_process(store, attempt, world):
                return None
            return world
        if not (origin.may_be_renamed and _is_same_job(claim, stored_claim)):
            return None
        if _has_ended(store, attempt, world) and claim not in claims.values():
            return None
        world = f"{origin.world}-{next(suffixes)}"


def _claim_world(store: Store, attempt: int, world: str, claim: _Claim) -> _Claim:
    """Store the claim unless the world has one. Returns the one that it has then."""
    key = layout.world_folder(attempt, world) / layout.CLAIM_NAME
    if not store.create(key, json.dumps(claim).encode()):
        return _read_claim(store, attempt, world) or {}
    try:
        return manifest.read_json(store, key)
    except DamagedFileError as error:
        # The next attempt would fare no better.
        raise OSError(f"what was just written is lost: {error}") from None


def _holds_another_finished_job(
    store: Store, attempt: int, claims: dict[str, _Claim | None], origin: Origin, claim: _Claim
) -> bool:
    other_worlds = []
    for world, stored_claim in claims.items():
        if stored_claim is None or world == origin.world:
            continue
        if _is_same_job(claim, stored_claim):
            return False
        other_worlds.append(world)
    return bool(other_worlds) and all(_has_ended(store, attempt, world) for world in other_worlds)


def _is_same_job(claim: _Claim, other: _Claim) -> bool:
    return claim["job"] is not None and other.get("job") == claim["job"]


def _read_claim(store: Store, attempt: int, world: str) -> _Claim | None:
    """None if the world is free. A world with ranks and no readable claim has an empty one, which matches no other."""
    try:
        return manifest.read_json(store, layout.world_folder(attempt, world) / layout.CLAIM_NAME)
    except DamagedFileError:
        if ranks(store, attempt, world):
            return {}
        return None


def _sample_manifests(store: Store, attempt: int, world: str) -> list[RankManifest]:
    manifests = []
    for files in ranks(store, attempt, world)[:NUM_SAMPLED_RANKS]:
        with contextlib.suppress(DamagedFileError):
            manifests.append(manifest.read_rank(store, files))
    return manifests


def _has_ended(store: Store, attempt: int, world: str) -> bool:
    return any(was_gone_at(rank, time.time_ns()) for rank in _sample_manifests(store, attempt, world))


def _ended_before_this_process(store: Store, attempt: int, world: str) -> bool:
    """A job may fail before all its ranks have joined, and its restart must not fill their places."""
    started_ns = processes.start_time_ns() - _MARGIN_NS
    return any(was_gone_at(rank, started_ns) for rank in _sample_manifests(store, attempt, world))


def was_gone_at(rank: RankManifest, time_ns: int) -> bool:
    """Whether the rank had ended, or been killed, by this time."""
    if rank.ending.state != "running":
        return rank.last_sign_ns < time_ns
    is_alive = rank.process_is_alive()
    if is_alive is None:
        # It is on another host, so only its heartbeat tells.
        return rank.alive_ns + manifest.SILENT_AFTER_S * 1e9 < time_ns
    return not is_alive and rank.alive_ns < time_ns


def _digest(text: str) -> str:
    """The text is made of environment variables, which must not be stored."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
