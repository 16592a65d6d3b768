"""A model that processes call and do not train. Several ranks may hold it together, and don't say how."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probe.checks.weight_sync.comparison import MIN_SHARE_LINKED, Comparison, Use
from probe.checks.weight_sync.links import Part
from probe.checks.weight_sync.versions import TrainedModel
from probe.storage.weights import entries

MAX_RANKS_OF_COPY = 64
# For a trainer whose log is read later.
NUM_USES_KEPT = 64


@dataclass
class RankUse:
    """The latest use on one rank."""

    log: str
    entry: entries.Use
    tensors: tuple[entries.Tensor, ...]
    values: NDArray[np.void]


class Copy:
    """It is compared with every trained model, until it has been seen to follow one."""

    def __init__(self, model: str, logs: dict[int, str], caller: str) -> None:
        self.model = model
        # By rank.
        self.logs = logs
        self.caller = caller
        self.comparisons: list[Comparison] = []
        self.has_changed = False
        self._recent: deque[Use] = deque(maxlen=NUM_USES_KEPT)
        self._members: Sequence[RankUse] = ()

    @property
    def best(self) -> Comparison | None:
        linked = [own for own in self.comparisons if own.since_ns is not None and own.share_linked >= MIN_SHARE_LINKED]
        return max(linked, key=lambda own: (own.lag.num_syncs > 0, own.share_linked), default=None)

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._recent[-1].parts

    def add(self, members: Sequence[RankUse]) -> None:
        """`members` are in the order of `logs`."""
        pairs = list(zip(members, self._members, strict=False))
        has_layout = bool(pairs) and all(new.tensors is old.tensors for new, old in pairs)
        if has_layout:
            parts = self.parts
        else:
            ranks = zip(self.logs, members, strict=True)
            parts = tuple(Part(rank, tensor) for rank, member in ranks for tensor in member.tensors)
        if has_layout and all(new.values is old.values for new, old in pairs):
            values = self._recent[-1].values
        else:
            values = np.concatenate([member.values for member in members])
            self.has_changed |= has_layout
        self._members = members
        first = members[0].entry
        was_loaded = any(member.entry.was_loaded for member in members)
        use = Use(first.time_ns, first.step, first.call, parts, values, was_loaded, first.was_busy_until_ns)
        self._recent.append(use)
        for comparison in self.comparisons:
            comparison.add(use)

    def advance(self, trained_models: Sequence[TrainedModel], *, is_final: bool) -> None:
        if not any(own.lag.num_syncs for own in self.comparisons):
            for trained in trained_models[len(self.comparisons) :]:
                self.comparisons.append(Comparison(trained))
                for use in self._recent:
                    self.comparisons[-1].add(use)
        for comparison in self.comparisons:
            comparison.advance(is_final=is_final)
        if len(self.comparisons) > 1 and (best := self.best) and best.lag.num_syncs:
            self.comparisons = [best]


class CopyGroup:
    """One model in one process group. A copy is 1, 2 or more neighbouring ranks: as many as explain most of it."""

    def __init__(self, model: str, world_size: int) -> None:
        self._model = model
        self._sizes = [size for size in range(1, min(world_size, MAX_RANKS_OF_COPY) + 1) if world_size % size == 0]
        self._latest: dict[int, RankUse] = {}
        # By size and first rank.
        self._copies: dict[tuple[int, int], Copy] = {}

    @property
    def copies(self) -> Iterator[Copy]:
        size = self._best_size()
        return (copy for (own_size, _), copy in self._copies.items() if own_size == size)

    def add(self, rank: int, use: RankUse) -> None:
        """The ranks of a copy make the same calls, so only readings before the same one belong together."""
        self._latest[rank] = use
        for size in self._sizes:
            first = rank - rank % size
            ranks = range(first, first + size)
            members = [self._latest[own] for own in ranks if own in self._latest]
            if len(members) < size or any(member.entry.call != use.entry.call for member in members):
                continue
            if (size, first) not in self._copies:
                logs = {own: self._latest[own].log for own in ranks}
                self._copies[size, first] = Copy(self._model, logs, use.entry.caller)
            self._copies[size, first].add(members)

    def advance(self, trained_models: Sequence[TrainedModel], *, is_final: bool) -> None:
        for copy in self._copies.values():
            copy.advance(trained_models, is_final=is_final)
        if len(self._sizes) > 1 and any(copy.best and copy.best.lag.num_syncs > 1 for copy in self.copies):
            self._sizes = [self._best_size()]
            self._copies = {key: copy for key, copy in self._copies.items() if key[0] in self._sizes}

    def _best_size(self) -> int:
        shares = dict.fromkeys(self._sizes, 0.0)
        for (size, _), copy in self._copies.items():
            if best := copy.best:
                shares[size] = max(shares[size], round(best.share_linked, 6))
        return max(shares, key=lambda size: shares[size])
