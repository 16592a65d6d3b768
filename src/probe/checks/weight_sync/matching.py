"""Tells which version of a trained model a copy holds at one moment, and which tensors do not fit that."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from probe.checks.weight_sync.links import Link, Part, ValueIndex
from probe.checks.weight_sync.names import fusable_groups
from probe.checks.weight_sync.versions import TrainedModel, Version

NUM_RECENT_VERSIONS = 8
# Between two sketches, as a share of the norm. Rounding to bfloat16 gives 0.002, and another order 1.4.
MAX_DISTANCE_IN_ORDER = 0.1

Flaw = Literal["stale", "swapped", "unmatched", "reordered"]


@dataclass
class Misfit:
    """A link whose values are not those of the copy's version."""

    link: Link
    flaw: Flaw
    stale_by: int | None = None
    # The name of the trainer's tensor whose values it has.
    holds: str | None = None
    # Of a fused tensor, the names of the trainer's tensors that are stale in it.
    stale_part: str | None = None
    # What is known of values that match nothing.
    state: Literal["not finite", "zero", None] = None


@dataclass
class Match:
    """`version` is the newest one of which the copy holds something, and None if that can't be told."""

    version: Version | None
    misfits: list[Misfit] = field(default_factory=list)
    # The elements that are of `version` and not of the one beside it.
    numel_telling: int = 0


class Matcher:
    """For one list of links. It compares all of them with many versions at once."""

    def __init__(self, trained: TrainedModel, parts: Sequence[Part], links: Sequence[Link]) -> None:
        self.links = links
        self._trained = trained
        self._parts, self._part_starts = _flattened([link.parts for link in links])
        self._columns, self._column_starts = _flattened([link.columns for link in links])
        self._first_parts = self._parts[self._part_starts]
        self._first_columns = self._columns[self._column_starts]
        pairs = [(parts[link.parts[0]].tensor, trained.tensors[link.columns[0]]) for link in links]
        is_whole = [len(link.columns) == 1 and link.numel == trained.whole_numels[link.columns[0]] for link in links]
        is_alike = [own.shape == other.shape and own.has_positions and other.has_positions for own, other in pairs]
        self._has_order = np.array(is_whole) & np.array(is_alike)
        self._has_hash = self._has_order & np.array([own.dtype == other.dtype for own, other in pairs])
        self._has_order &= np.array([len(own.shape) > 1 for own, _ in pairs])
        self._numels = np.array([link.numel for link in links])
        self._groups = fusable_groups(trained.tensors)
        self._was_missing: Any = np.zeros(len(links), bool)
        # Those that stale tensors have lately been found in.
        self._old_versions: deque[Version] = deque(maxlen=NUM_RECENT_VERSIONS)

    def fingerprints(self, values: NDArray[np.void]) -> NDArray[np.uint64]:
        """The copy's, by link."""
        return self._of_copy(values, "fingerprint")

    def trained_fingerprints(self, version: Version) -> NDArray[np.uint64]:
        return np.add.reduceat(version.values["fingerprint"][self._columns], self._column_starts)

    def whole_versions(self, versions: Sequence[Version]) -> list[Version]:
        """Those of which every shard has come."""
        wanted = self._trained.whole_numels[self._columns]
        return [version for version in versions if np.array_equal(version.numels[self._columns], wanted)]

    def match(self, values: NDArray[np.void], newest: int, former: Version | None) -> Match:
        """`newest` is the number of the trainer's version at that time."""
        versions = self.whole_versions(self._likely_versions(former))
        matches = self._matches(values, versions)
        is_missing = ~matches.any(axis=0)
        # All versions are searched once for a tensor, and not at each sync for as long as it matches none.
        if (is_missing & ~self._was_missing).any() or is_missing.mean() > 0.5:
            versions = self.whole_versions(self._trained.versions)
            matches = self._matches(values, versions)
        self._was_missing = ~matches.any(axis=0)
        is_counted = np.array([link.is_confirmed and not link.is_excused for link in self.links])
        agreeing = np.flatnonzero(matches[:, is_counted].all(axis=1))
        if agreeing.size:
            row = _newest_of(agreeing, versions, newest)
        elif matches.any():
            scores = matches @ self._numels
            scores[: matches.argmax(axis=0).max()] = -1
            row = _newest_of(np.flatnonzero(scores == scores.max()), versions, newest)
        else:
            return Match(None, [self._unmatched(index, values) for index in range(len(self.links))])
        beside = row + 1 if row + 1 < len(versions) else row - 1
        numel_telling = int(self._numels[matches[row] & ~matches[beside]].sum())
        misfits = self._misfits(values, versions, matches, row) + self._reordered(values, versions[row], matches[row])
        return Match(versions[row], misfits, numel_telling)

    def _likely_versions(self, former: Version | None) -> list[Version]:
        versions = {*self._trained.versions[-NUM_RECENT_VERSIONS:], *self._old_versions, *filter(None, [former])}
        return sorted(versions, key=lambda version: version.number)

    def _stale(self, link: Link, held: Version, newest: Version, part: str | None = None) -> Misfit:
        link.is_confirmed = True
        if held not in self._old_versions:
            self._old_versions.append(held)
        return Misfit(link, "stale", newest.number - held.number, stale_part=part)

    def _matches(self, values: NDArray[np.void], versions: list[Version]) -> NDArray[np.bool_]:
        """By version and link. The hash tells versions apart that round to the same bfloat16."""
        if not versions:
            return np.zeros((0, len(self.links)), bool)
        held = np.stack([version.values["fingerprint"] for version in versions])
        matches = np.add.reduceat(held[:, self._columns], self._column_starts, axis=1) == self.fingerprints(values)
        hashes = np.stack([version.values["hash"] for version in versions])[:, self._first_columns]
        exact = matches & self._has_hash & (hashes == self._of_copy(values, "hash"))
        # A transport may round them on the way, and a hash that is equal even so says nothing.
        is_exact = np.array_equal(exact.any(axis=0), matches.any(axis=0) & self._has_hash)
        return np.where(self._has_hash, exact, matches) if is_exact else matches

    def _misfits(
        self, values: NDArray[np.void], versions: list[Version], matches: NDArray[np.bool_], row: int
    ) -> list[Misfit]:
        misfits = []
        index_of_values = None
        fingerprints = self.fingerprints(values).tolist()
        for index, link in enumerate(self.links):
            if matches[row, index]:
                link.is_confirmed = True
                continue
            if (earlier := np.flatnonzero(matches[:row, index])).size:
                misfits.append(self._stale(link, versions[earlier[-1]], versions[row]))
                continue
            if partly_stale := self._partly_stale(link, fingerprints[index], versions[: row + 1]):
                misfits.append(partly_stale)
                continue
            tensors = self._trained.tensors
            index_of_values = index_of_values or ValueIndex(self._trained, [versions[row]], self._groups)
            others = index_of_values.find(fingerprints[index], link.numel)
            if others:
                misfits.append(Misfit(link, "swapped", holds=" + ".join(tensors[column].name for column in others[0])))
            else:
                misfits.append(self._unmatched(index, values))
        return misfits

    def _partly_stale(self, link: Link, fingerprint: int, versions: list[Version]) -> Misfit | None:
        """Some of the tensors that the copy has fused may be of the last version, and the others of an earlier one."""
        held = np.stack([version.values["fingerprint"][list(link.columns)] for version in versions])
        for size in range(1, len(link.columns)):
            for stale in map(list, itertools.combinations(range(len(link.columns)), size)):
                totals = held[-1].sum() + (held[:, stale] - held[-1, stale]).sum(axis=1)
                if (rows := np.flatnonzero(totals == np.uint64(fingerprint))).size:
                    names = " + ".join(self._trained.tensors[link.columns[member]].name for member in stale)
                    return self._stale(link, versions[rows[-1]], versions[-1], names)
        return None

    def _unmatched(self, index: int, values: NDArray[np.void]) -> Misfit:
        link = self.links[index]
        norms = values["norm"][list(link.parts)]
        if np.isnan(norms).any():
            return Misfit(link, "unmatched", state="not finite")
        return Misfit(link, "unmatched", state=None if norms.any() else "zero")

    def _reordered(self, values: NDArray[np.void], version: Version, is_matched: NDArray[np.bool_]) -> list[Misfit]:
        """An engine may lay a tensor out as it likes, but then does so from the start."""
        held = version.values[self._first_columns]
        distances = np.linalg.norm(self._of_copy(values, "sketch") - held["sketch"], axis=1)
        is_judged = is_matched & self._has_order & (held["norm"] > 0) & np.isfinite(distances)
        is_in_order = distances <= MAX_DISTANCE_IN_ORDER * held["norm"]
        misfits = []
        for index in np.flatnonzero(is_judged).tolist():
            link = self.links[index]
            link.was_in_order |= is_in_order[index]
            if not is_in_order[index]:
                misfits.append(Misfit(link, "reordered"))
        return misfits

    def _of_copy(self, values: NDArray[np.void], name: str) -> NDArray[np.uint64]:
        return np.add.reduceat(values[name][self._parts], self._part_starts)


def _flattened(groups: Sequence[Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """All members, and where each group starts among them."""
    sizes = np.array([len(group) for group in groups])
    return np.array([member for group in groups for member in group]), np.cumsum(sizes) - sizes


def _newest_of(rows: NDArray[np.int64], versions: list[Version], newest: int) -> int:
    """Of versions that have the same values, one that the trainer had yet to make is taken last."""
    made = [row for row in rows.tolist() if versions[row].number <= newest]
    return made[-1] if made else int(rows[0])
