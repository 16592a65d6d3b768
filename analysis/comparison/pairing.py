"""Pairs the tensors of two runs' step, whatever their parallel layouts."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import wholes
from .keys import ACTIVATION_ROLES, BACKWARD_ROLES, Position
from .side import Side
from .tensor import Key, Tensor

# What differs by design when the ranks or the microbatches share out the batch differently.
_OF_ONE_BATCH_PIECE = (*BACKWARD_ROLES, "loss", "updated buffer")
# The same tensor, as one run has it: the keys that it goes by in each turn.
Turns = list[Key]


@dataclass(slots=True, eq=False)
class Pair:
    key: Key
    run: Tensor
    reference: Tensor
    # Its ranks in the run, where each is compared by itself.
    ranks: list[int]


class Unmatched(NamedTuple):
    name: str
    role: str
    slot: str
    reason: str


ONLY_IN_RUN, ONLY_IN_REFERENCE = "only in the run", "only in the reference"
_SPLIT_UNKNOWN = "the pieces don't add up to one size"


class Pairing:
    def __init__(self, run: Side, reference: Side) -> None:
        self.run, self.reference = run, reference
        self.is_rank_by_rank = run.layout == reference.layout and _shapes_agree(run, reference)
        is_alike = len(run.trained_turns) == len(reference.trained_turns)
        is_whole = run.num_batch_pieces == reference.num_batch_pieces == 1
        self.splits_batch = not self.is_rank_by_rank and not (is_alike and is_whole)
        self.unclips = run.clipping is not None and reference.clipping is not None
        self.unmatched: list[Unmatched] = []
        # Of the keys that could have a partner: how many each run has, and how many have found one.
        self.num_keys = [0, 0]
        self.num_matched = 0
        self._unscaled = {id(side): _unscales_gradients(side, other) for side, other in self._both_ways}

    @property
    def _both_ways(self) -> tuple[tuple[Side, Side], ...]:
        return (self.run, self.reference), (self.reference, self.run)

    def pairs(self) -> Iterator[list[Pair]]:
        """Those of one key at a time, causes before their effects."""
        own, others = self._keys(self.run), self._keys(self.reference)
        self.num_keys = [len(own), len(others)]
        partners = self._partners(own, others)
        follows_run = self.run.num_stages == 1 and (self.reference.num_stages > 1 or self.is_rank_by_rank)

        def position(key: Key) -> Position:
            return self.run.order[own[key][0]] if follows_run else self.reference.order[others[partners[key]][0]]

        for key in sorted(partners, key=position):
            found = list(self._pair(key, own[key], others[partners[key]]))
            self.num_matched += 1
            if found:
                yield found
            elif _sample(self.run, own[key][0]).numel > 1:  # such as the loss of one piece of the batch
                self._leave(self.run, own[key][0], _SPLIT_UNKNOWN)
        for key in own.keys() - partners.keys():
            self._leave(self.run, own[key][0], ONLY_IN_RUN)
        for key in others.keys() - set(partners.values()):
            self._leave(self.reference, others[key][0], ONLY_IN_REFERENCE)

    def caller_of(self, pair: Pair) -> str | None:
        """The module that made the call."""
        call = self.run.ranks[pair.run.rank].enclosing(pair.run.call)
        return call["name"] if call else None

    def is_data(self, pair: Pair) -> bool:
        """Whether it is an input of the step's first model, on the first stage."""
        keyed = self.run.ranks[pair.run.rank]
        if pair.key.role != "input" or pair.run.call not in keyed.outermost or self.run.stages[pair.run.rank]:
            return False
        return pair.run.name == keyed.step.calls[next(iter(keyed.outermost))]["name"] and (
            not pair.run.is_float or keyed.outermost[pair.run.call] == 0
        )

    def _keys(self, side: Side) -> dict[Key, Turns]:
        """Where one run evaluates in between and the other doesn't, only the turns that train are counted."""
        is_same = self.run.num_turns == self.reference.num_turns and not self.splits_batch
        numbers = {turn: 0 if self.splits_batch else index for index, turn in enumerate(side.trained_turns)}
        found: dict[Key, Turns] = defaultdict(list)
        for key in side.order:
            is_left_out = key.role == "local_grad" or (self.splits_batch and key.role in _OF_ONE_BATCH_PIECE)
            if (is_left_out and not self.is_rank_by_rank) or not side.holders(key):
                continue
            if is_same or key.role not in ACTIVATION_ROLES or key.role == "loss":
                found[key].append(key)
            elif key.turn in numbers:
                found[key._replace(turn=numbers[key.turn])].append(key)
        return found

    def _partners(self, own: dict[Key, Turns], others: dict[Key, Turns]) -> dict[Key, Key]:
        """One run may pass by name what the other passes by position, so the slots left over go by their order."""
        partners = {key: key for key in own if key in others}
        free: dict[Key, list[Key]] = defaultdict(list)
        for key in others:
            if key not in own and key.role in ACTIVATION_ROLES:
                free[key._replace(slot="")].append(key)
        for key in (key for key in own if key not in others and free):
            tensor, candidates = _sample(self.run, own[key][0]), free[key._replace(slot="")]
            for other in candidates:
                is_renamed = not (key.slot.isidentifier() and other.slot.isidentifier())
                if is_renamed and self._may_be_one(tensor, _sample(self.reference, others[other][0])):
                    partners[key] = other
                    candidates.remove(other)
                    break
        return partners

    def _may_be_one(self, one: Tensor, other: Tensor) -> bool:
        first = 1 if self.splits_batch else 0
        return (
            one.is_float == other.is_float
            and len(one.shape) == len(other.shape)
            and (one.shape[first:] == other.shape[first:])
        )

    def _pair(self, key: Key, own: Turns, others: Turns) -> Iterator[Pair]:
        mine, theirs = self._records(self.run, own), self._records(self.reference, others)
        if self.is_rank_by_rank:
            by_rank = {record.rank: record for record, _ in theirs}
            alike: dict[object, Pair] = {}
            for record in (record for record, _ in mine if record.rank in by_rank):
                other = by_rank[record.rank]
                value = (record.hash, other.hash, record.norm, other.norm)
                alike.setdefault(value, Pair(key, record, other, [])).ranks.append(record.rank)
            if all(pair.run.global_positions == pair.reference.global_positions for pair in alike.values()):
                yield from map(_without_layout, alike.values())
                return
        ones, twos = (
            wholes.assemble([record for record, _ in found], side.recorded, [turn for _, turn in found])
            for side, found in ((self.run, mine), (self.reference, theirs))
        )
        if ones and twos:
            yield from map(_without_layout, self._across_layouts(key, ones, twos))

    def _across_layouts(self, key: Key, ones: list[Tensor], twos: list[Tensor]) -> Iterator[Pair]:
        mine, theirs = wholes.distinct(ones), wholes.distinct(twos)
        everyone = sorted({rank for each in ones for rank in each.ranks})
        is_activation = key.role in ACTIVATION_ROLES
        if len(ones) == len(twos) == 1 or (len(mine) == len(theirs) == 1 and mine[0].numel == theirs[0].numel):
            yield Pair(key, mine[0], theirs[0], everyone)
        elif len({each.numel for each in mine + theirs}) == 1 and not (self.splits_batch and is_activation):
            yield from _copies_or_terms(key, ones, twos)
        elif found := _equally_large(ones, twos):
            yield Pair(key, wholes.pooled(found[0]), wholes.pooled(found[1]), everyone)
        elif not is_activation or (key.role == "input" and self._is_batch(ones[0])):
            yield Pair(key, _as_one(mine), _as_one(theirs), everyone)

    def _is_batch(self, tensor: Tensor) -> bool:
        return any(tensor.records[0] is first for turns in self.run.batches.values() for _, first in turns)

    def _records(self, side: Side, turns: Turns) -> list[tuple[Tensor, int]]:
        return [
            (side.ranks[rank].tensors[key].scaled(self.factor(side, key, rank)), key.turn)
            for key in turns
            for rank in side.holders(key)
        ]

    def factor(self, side: Side, key: Key, rank: int) -> float:
        """Undoes the loss scale, and the clipping that would spread one gradient's fault to all."""
        if key.role == "grad":
            clipped_by = side.clipping[rank] if self.unclips and side.clipping else 1.0
            return 1 / clipped_by / (1.0 if self._unscaled[id(side)] else side.loss_scale)
        return 1 / side.loss_scale if key.role in (*BACKWARD_ROLES, "loss", "local_grad") else 1.0

    def _leave(self, side: Side, key: Key, reason: str) -> None:
        self.unmatched.append(Unmatched(_sample(side, key).name, key.role, key.slot, reason))


def _sample(side: Side, key: Key) -> Tensor:
    return side.ranks[side.holders(key)[0]].tensors[key]


def _without_layout(pair: Pair) -> Pair:
    """A port may keep its weights transposed, or its channels last. Positions then don't correspond."""
    shapes = [[size for size in each.shape if size != 1] for each in (pair.run, pair.reference)]
    if shapes[0] != shapes[1] and sorted(shapes[0]) == sorted(shapes[1]) and pair.run.hash != pair.reference.hash:
        pair.run, pair.reference = (replace(each, sketch=None, hash=None) for each in (pair.run, pair.reference))
    return pair


def _shapes_agree(run: Side, reference: Side) -> bool:
    """With equally many ranks, one run may still cut its weights by hand, and the other its batch."""
    if len(run.ranks) == 1:
        return True
    own, others = run.first.tensors, reference.first.tensors
    both = [key for key in own if key.role == "parameter" and key in others]
    is_cut_alike = sum(own[key].shape != others[key].shape for key in both) <= 1
    return is_cut_alike and (run.num_batch_pieces == reference.num_batch_pieces or _same_batch_shape(run, reference))


def _same_batch_shape(run: Side, reference: Side) -> bool:
    shapes = [[turns[0][1].shape for turns in side.batches.values()] for side in (run, reference)]
    return shapes[0] == shapes[1]


def _unscales_gradients(side: Side, other: Side) -> bool:
    """A fused optimizer is handed gradients that are still scaled."""
    if side.loss_scale == 1 or side.first.having("total_norm"):
        return True
    losses = [each.size / side.loss_scale for each in side.first.having("loss")]
    steps = [(each.size, each.numel) for each in side.first.having("grad") if each.size]
    theirs = [each.size / math.sqrt(each.numel) for each in other.first.having("grad") if each.size]
    if not (losses and steps and theirs):
        return True
    ratio = statistics.median(size / math.sqrt(numel) for size, numel in steps) / statistics.median(theirs)
    return ratio < math.sqrt(side.loss_scale) if side.loss_scale > 1 else ratio > math.sqrt(side.loss_scale)


def _copies_or_terms(key: Key, ones: list[Tensor], twos: list[Tensor]) -> Iterator[Pair]:
    """Tensors of the full size that differ between ranks are partial sums, or else copies of which some are wrong."""
    mine, theirs = wholes.distinct(ones), wholes.distinct(twos)
    if key.role in (*ACTIVATION_ROLES, "grad"):
        options = [(a, b) for a in _readings(mine) for b in _readings(theirs)]
        one, other = min(
            options,
            key=lambda option: (
                math.dist(option[0].sketch or (0,), option[1].sketch or (0,))
                if option[0].sketch and option[1].sketch
                else math.inf
            ),
        )
        if one.joined_as == "sum" and one not in mine:
            yield Pair(key, replace(one, joined_as="terms"), other, one.ranks)
            return
        theirs = [other]
    for one in mine:
        ranks = {rank for each in ones if (each.hash, each.size) == (one.hash, one.size) for rank in each.ranks}
        yield Pair(key, one, theirs[0], sorted(ranks))


def _readings(versions: list[Tensor]) -> list[Tensor]:
    total = wholes.summed(versions) if len(versions) > 1 else None
    return [*versions[:16], total] if total else versions[:16]


def _equally_large(ones: list[Tensor], twos: list[Tensor]) -> tuple[list[Tensor], list[Tensor]] | None:
    """Equal pieces are copies, unless they are needed to make up the size, as the halves of a tensor of ones are."""
    mine, theirs = wholes.distinct(ones), wholes.distinct(twos)
    sizes = [sum(each.numel for each in pieces) for pieces in (mine, theirs)]
    if sizes[0] == sizes[1]:
        return mine, theirs
    is_mine = sizes[0] < sizes[1]
    (few, everything), many = (mine, ones) if is_mine else (theirs, twos), theirs if is_mine else mine
    times, rest = divmod(max(sizes), min(sizes))
    if rest or times * len(few) > len(everything) or few[0].numel >= max(sizes) // len(many) * len(many):
        return None
    if few[0].numel >= many[0].numel:
        return None
    return (few * times, many) if is_mine else (many, few * times)


def _as_one(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else wholes.pooled(pieces)
