"""Compares one copy with one trained model, each time that the copy is used."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from probe.checks.weight_sync.lag import Lag
from probe.checks.weight_sync.links import Link, Linker, Part
from probe.checks.weight_sync.matching import Flaw, Match, Matcher, Misfit
from probe.checks.weight_sync.rounds import Round
from probe.checks.weight_sync.versions import Moment, TrainedModel, Version

# Of the copy's elements. Below it, the copy is of some other model.
MIN_SHARE_LINKED = 0.25
NUM_FIRST_SEARCHES = 8
MAX_WAITING = 1024
MAX_FAULTS = 8


@dataclass(frozen=True)
class Use:
    """A copy's weights at one moment, on all of its ranks. `values` is the same object while they stay as they are."""

    time_ns: int
    step: int | None
    call: int
    parts: tuple[Part, ...]
    values: NDArray[np.void]
    was_loaded: bool
    was_busy_until_ns: int


@dataclass
class Fault:
    """The first use in which some tensors had a flaw."""

    flaw: Flaw
    round: Round
    misfits: list[Misfit]
    # Those that hold the tensors, or those of them whose part has not changed.
    ranks: list[int]
    is_of_most_tensors: bool
    num_uses: int = 1
    is_over: bool = False
    # Of its links that have never matched, those that have sat out a sync.
    left_out: set[Link] = field(default_factory=set)


class Comparison:
    """A use waits until the trainer has logged all that it had held by then."""

    def __init__(self, trained: TrainedModel) -> None:
        self.trained = trained
        self.lag = Lag()
        self.rounds: list[Round] = []
        self.faults: list[Fault] = []
        self.parts: tuple[Part, ...] = ()
        self.links: list[Link] = []
        self.share_linked = 0.0
        # The time of the first use in which it was a copy of this model.
        self.since_ns: int | None = None
        self.num_unknown = 0
        self._waiting: deque[Use] = deque()
        self._matcher: Matcher | None = None
        self._last_use: Use | None = None
        self._last_version: Version | None = None
        self._last_fingerprints: NDArray[np.uint64] | None = None
        self._num_searches = 0

    def add(self, use: Use) -> None:
        self._waiting.append(use)
        if len(self._waiting) > MAX_WAITING:
            self._judge(self._waiting.popleft())

    def advance(self, *, is_final: bool = False) -> None:
        while self._waiting and (is_final or self.trained.has_passed(self._waiting[0].time_ns)):
            self._judge(self._waiting.popleft())

    def _judge(self, use: Use) -> None:
        last, self._last_use = self._last_use, use
        moment = self.trained.moment_at(use.time_ns)
        is_new = last is None or use.values is not last.values
        former = moment if last is None else self.trained.moment_at(last.time_ns)
        is_overlap = last is not None and self.trained.moment_at(use.was_busy_until_ns).number > former.number
        self.lag.num_overlaps += is_overlap
        if not is_new and moment is former:
            return
        # That is the trainer's fault, and NaNs have many bit patterns.
        # One rank may have sent the next version before the rank that logs it has ended its update.
        may_be_next = bool(np.isnan(use.values["norm"]).any())
        if not self.trained.is_finite_at(moment.number + may_be_next) or not self.trained.is_finite_at(moment.number):
            if self.since_ns is not None:
                self._add_round(use, moment, None, is_flawed=False)
            return
        self._link(use, is_new)
        if self._matcher is None or self.share_linked < MIN_SHARE_LINKED:
            return
        self.since_ns = self.since_ns or use.time_ns
        match = self._matcher.match(use.values, moment.number, self._last_version)
        self._excuse_merged(match)
        misfits = [misfit for misfit in match.misfits if _counts(misfit)]
        numel_unmatched = sum(own.link.numel for own in misfits if own.flaw == "unmatched" and own.link.is_confirmed)
        if numel_unmatched > match.numel_telling and self._may_have_unlogged_version(use, moment):
            self.num_unknown += 1
            self._add_round(use, moment, None, is_flawed=False)
            return
        is_of_most = 2 * numel_unmatched > sum(link.numel for link in self.links)
        version = None if is_of_most else match.version
        round_ = self._add_round(use, moment, version, is_flawed=any(own.link.is_confirmed for own in misfits))
        self._note_faults(misfits, round_, use, last, is_of_most)
        if version is not None:
            self._follow_lag(use, round_, version, is_overlap)

    def _link(self, use: Use, is_new: bool) -> None:
        if use.parts != self.parts:
            self.parts, self.links = use.parts, []
            self._matcher = self._last_fingerprints = None
        if not self._is_search_due(is_new):
            return
        links = Linker(self.trained, use.parts, use.values).links(self.links)
        confirmed = {index for link in links if link.is_confirmed for index in link.parts}
        numels = [part.tensor.numel for part in use.parts]
        self.share_linked = sum(numels[index] for index in confirmed) / max(1, sum(numels))
        if links != self.links:
            known = dict(zip(self.links, _as_list(self._last_fingerprints), strict=False))
            self.links = links
            self._matcher = Matcher(self.trained, use.parts, links) if links else None
            if known:
                self._last_fingerprints = np.array([known.get(link, 0) for link in links], np.uint64)

    def _is_search_due(self, is_new: bool) -> bool:
        """A search is slow, so for tensors that are never found it gets rare."""
        is_copy = self.share_linked >= MIN_SHARE_LINKED
        if is_copy and not self.links:
            return True
        if is_copy and (self.share_linked == 1 or not is_new):
            return False
        self._num_searches += 1
        return self._num_searches <= NUM_FIRST_SEARCHES or self._num_searches.bit_count() == 1

    def _excuse_merged(self, match: Match) -> None:
        """An engine may be sent a frozen weight with its adapter added in."""
        tensors = self.trained.tensors
        suspects = [own.link for own in match.misfits if own.flaw == "unmatched" and not own.link.is_excused]
        suspects = [link for link in suspects if not tensors[link.columns[0]].is_trainable]
        if not suspects:
            return
        linked = {column for link in self.links for column in link.columns}
        unsent = [tensor.name for column, tensor in enumerate(tensors) if tensor.is_trainable and column not in linked]
        modules = {".".join(name.split(".")[:-depth]) for name in unsent for depth in (1, 2, 3)}
        for link in suspects:
            own = (tensors[column].name.rpartition(".")[0].removesuffix(".base_layer") for column in link.columns)
            link.is_excused = not modules.isdisjoint(own)

    def _may_have_unlogged_version(self, use: Use, moment: Moment) -> bool:
        assert self._matcher is not None
        if not self.trained.has_passed(use.time_ns):
            return True
        first = 0 if self._last_version is None else self._last_version.number
        since = [version for version in self.trained.versions if first <= version.number <= moment.number + 1]
        return len(self._matcher.whole_versions(since)) < moment.number + 2 - first

    def _add_round(self, use: Use, moment: Moment, version: Version | None, *, is_flawed: bool) -> Round:
        number = None if version is None else version.number
        # The trainer's clock may be ahead.
        if version is not None and version.number > moment.number:
            moment = Moment(moment.time_ns, version.number, version.step)
        self.rounds.append(Round(use.time_ns, use.step, number, moment.number, moment.step, is_flawed))
        return self.rounds[-1]

    def _note_faults(self, misfits: list[Misfit], round_: Round, use: Use, last: Use | None, is_of_most: bool) -> None:
        new = {(misfit.flaw, misfit.link.name): misfit for misfit in misfits}
        for fault in self.faults:
            known = [new.pop((fault.flaw, own.link.name), None) for own in fault.misfits]
            fault.num_uses += any(known)
            fault.is_over = not any(known)
        for flaw in dict.fromkeys(flaw for flaw, _ in new):
            if len(self.faults) < MAX_FAULTS:
                own = [misfit for misfit in misfits if misfit.flaw == flaw and (flaw, misfit.link.name) in new]
                self.faults.append(Fault(flaw, round_, own, _ranks_at_fault(own, use, last), is_of_most))

    def _follow_lag(self, use: Use, round_: Round, version: Version, is_overlap: bool) -> None:
        assert self._matcher is not None
        fingerprints = self._matcher.fingerprints(use.values)
        former, former_version = self._last_fingerprints, self._last_version
        self._last_fingerprints, self._last_version = fingerprints, version
        has_changed = former_version is not None and version is not former_version and self._holds_other(former_version)
        self.lag.add(round_, use.call, has_changed=has_changed, was_loaded=use.was_loaded, is_overlap=is_overlap)
        if has_changed and former is not None and former_version is not None:
            trained = self._matcher.trained_fingerprints
            has_sat_out = (fingerprints == former) & (trained(version) != trained(former_version))
            sat_out = {link for link, has in zip(self.links, has_sat_out.tolist(), strict=True) if has}
            for fault in self.faults:
                fault.left_out |= sat_out.intersection(misfit.link for misfit in fault.misfits)

    def _holds_other(self, former: Version) -> bool:
        """A copy of frozen weights alone is of every version, and no sync has made it so."""
        assert self._last_version is not None
        counted = [link for link in self.links if link.is_confirmed and not link.is_excused]
        columns = [column for link in counted for column in link.columns]
        return not np.array_equal(former.values["hash"][columns], self._last_version.values["hash"][columns])


def _counts(misfit: Misfit) -> bool:
    return not misfit.link.is_excused and (misfit.flaw != "reordered" or misfit.link.was_in_order)


def _ranks_at_fault(misfits: list[Misfit], use: Use, last: Use | None) -> list[int]:
    """Of a tensor that several ranks hold together, a part that alone has not changed has missed the sync."""
    ranks = set()
    for misfit in misfits:
        parts = list(misfit.link.parts)
        if last is not None and last.parts == use.parts:
            parts = [index for index in parts if use.values["hash"][index] == last.values["hash"][index]] or parts
        ranks |= {use.parts[index].rank for index in parts}
    return sorted(ranks)


def _as_list(fingerprints: NDArray[np.uint64] | None) -> list[int]:
    return [] if fingerprints is None else fingerprints.tolist()
