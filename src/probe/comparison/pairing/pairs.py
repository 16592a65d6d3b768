"""Pairs the tensors of two runs' step, whatever their parallel layouts."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from probe.comparison.pairing import infer_layout, unshard
from probe.comparison.pairing.rank_tensors import ACTIVATION_ROLES, BACKWARD_ROLES, Position
from probe.comparison.pairing.step_tensors import StepTensors
from probe.comparison.tensor import Key, Pair, Tensor

# What differs by design when the ranks or the microbatches share out the batch differently.
_OF_ONE_BATCH_PIECE = (*BACKWARD_ROLES, "loss", "updated buffer")
# The same tensor, as one run has it: the keys that it goes by in each turn.
Turns = list[Key]


class Unmatched(NamedTuple):
    name: str
    role: str
    slot: str
    reason: str


ONLY_IN_RUN, ONLY_IN_REFERENCE = "only in the run", "only in the reference"
# A smaller factor is more likely a sum in place of a mean.
_MIN_LOSS_SCALE_BITS = 6.5
_SPLIT_UNKNOWN = "the pieces don't add up to one size"


class Pairing:
    def __init__(self, run: StepTensors, reference: StepTensors) -> None:
        self.run, self.reference = run, reference
        self._shards_alike = run.sharding == reference.sharding and _cuts_alike(run, reference)
        only_splits_batch = all(side.num_batch_pieces == len(side.ranks) for side in (run, reference))
        # Each rank computes what the same rank of the other run does.
        self.is_rank_by_rank = run.layout == reference.layout and (self._shards_alike or only_splits_batch)
        self.is_rank_by_rank &= run.num_batch_pieces == reference.num_batch_pieces or run.shapes == reference.shapes
        is_alike = len(run.trained_turns) == len(reference.trained_turns)
        is_whole = run.num_batch_pieces == reference.num_batch_pieces == 1
        self.splits_batch = not self.is_rank_by_rank and not (is_alike and is_whole)
        self.unmatched: list[Unmatched] = []
        # Of the keys that could have a partner: how many the run with fewer has, and how many have found one.
        self.num_matchable = self.num_matched = 0
        for side, other in ((run, reference), (reference, run)):
            side.loss_scale = _dumped_loss_scale(side, other) or side.loss_scale
        self._gradient_scales = {run: _gradient_scale(run, reference), reference: _gradient_scale(reference, run)}

    def pairs(self) -> Iterator[list[Pair]]:
        """Those of one key at a time, causes before their effects."""
        own, others = self._keys(self.run), self._keys(self.reference)
        self.num_matchable = min(len(own), len(others))
        partners = self._partners(own, others)
        follows_run = self.run.num_stages == 1 and (self.reference.num_stages > 1 or self.is_rank_by_rank)

        def position(key: Key) -> Position:
            return self.run.order[own[key][0]] if follows_run else self.reference.order[others[partners[key]][0]]

        for key in sorted(partners, key=position):
            found = list(map(_without_layout, self._pair(key, own[key], others[partners[key]])))
            self.num_matched += 1
            if any(each.run.has_only_checksum != each.reference.has_only_checksum for each in found):
                self._leave(self.run, own[key][0], "one has only a checksum")
            elif found:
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

    def _keys(self, side: StepTensors) -> dict[Key, Turns]:
        """Where one run evaluates in between and the other doesn't, only the turns that train are counted."""
        is_same = self.run.num_turns == self.reference.num_turns and not self.splits_batch
        numbers = {turn: 0 if self.splits_batch else index for index, turn in enumerate(side.trained_turns)}
        has_local_gradients = self.is_rank_by_rank and self._shards_alike
        has_local_gradients &= len(side.ranks) > 1 or (self.run.is_dump and self.reference.is_dump)
        found: dict[Key, Turns] = defaultdict(list)
        for key in side.order:
            is_left_out = key.role == "local_grad" and not has_local_gradients
            # A dump has one module's share of an input's gradient, and a run the whole.
            is_left_out |= key.role == "grad_input" and self.run.is_dump != self.reference.is_dump
            if is_left_out or (self.splits_batch and key.role in _OF_ONE_BATCH_PIECE) or not side.holders(key):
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

    def _pair(self, key: Key, own: Turns, others: Turns) -> list[Pair]:
        mine, theirs = self._records(self.run, own), self._records(self.reference, others)
        if self.is_rank_by_rank and (self._shards_alike or key.role in (*ACTIVATION_ROLES, "updated buffer", "buffer")):
            by_rank = {record.rank: record for record, _ in theirs}
            alike: dict[object, Pair] = {}
            for record in (record for record, _ in mine if record.rank in by_rank):
                other = by_rank[record.rank]
                value = (record.hash, other.hash, record.norm, other.norm)
                alike.setdefault(value, Pair(key, record, other, [])).ranks.append(record.rank)
            if all(pair.run.global_positions == pair.reference.global_positions for pair in alike.values()):
                return list(alike.values())
        ones, twos = unshard.assemble(mine, self.run.recorded), unshard.assemble(theirs, self.reference.recorded)
        if not ones or not twos:
            return []
        is_batch = any(mine[0][0] is first for turns in self.run.batches.values() for _, first in turns)
        return infer_layout.pairs_of(key, ones, twos, splits_batch=self.splits_batch, is_batch=is_batch)

    def _records(self, side: StepTensors, turns: Turns) -> list[tuple[Tensor, int]]:
        return [
            (side.ranks[rank].tensors[key].scaled(self.factor(side, key, rank)), key.turn)
            for key in turns
            for rank in side.holders(key)
        ]

    def factor(self, side: StepTensors, key: Key, rank: int) -> float:
        """Undoes the loss scale, and the clipping that would spread one gradient's fault to all."""
        if key.role == "grad":
            clipping = side.clipping if self.run.clipping and self.reference.clipping else None
            return 1 / (clipping[rank] if clipping else 1.0) / self._gradient_scales[side]
        return 1 / side.loss_scale if key.role in (*BACKWARD_ROLES, "loss", "local_grad") else 1.0

    def _leave(self, side: StepTensors, key: Key, reason: str) -> None:
        self.unmatched.append(Unmatched(_sample(side, key).name, key.role, key.slot, reason))


def _sample(side: StepTensors, key: Key) -> Tensor:
    return side.ranks[side.holders(key)[0]].tensors[key]


def _without_layout(pair: Pair) -> Pair:
    """A port may keep its weights transposed, or its channels last. Positions then don't correspond."""
    shapes = [[size for size in each.shape if size != 1] for each in (pair.run, pair.reference)]
    if shapes[0] != shapes[1] and sorted(shapes[0]) == sorted(shapes[1]) and pair.run.hash != pair.reference.hash:
        pair.run, pair.reference = (replace(each, sketch=None, hash=None) for each in (pair.run, pair.reference))
    return pair


def _cuts_alike(run: StepTensors, reference: StepTensors) -> bool:
    """With equally many ranks, one run may still cut its weights by hand. One other shape is a changed model."""
    own, others = run.first.tensors, reference.first.tensors
    both = [key for key in own if key.role == "parameter" and key in others]
    return len(run.ranks) == 1 or sum(own[key].shape != others[key].shape for key in both) <= 1


def _gradient_scale(side: StepTensors, other: StepTensors) -> float:
    """A fused optimizer is handed gradients that are still scaled. Their size beside the other run's tells."""
    if side.loss_scale == 1:
        return 1.0
    own, others = ([tensor.rms for tensor in each.first.having("grad") if tensor.size] for each in (side, other))
    if not own or not others:
        return 1.0
    ratio = math.log(statistics.median(own) / statistics.median(others))
    options = ((mine, theirs) for mine in (1.0, side.loss_scale) for theirs in (1.0, other.loss_scale))
    return min(options, key=lambda both: abs(ratio - math.log(both[0] / both[1])))[0]


def _dumped_loss_scale(side: StepTensors, other: StepTensors) -> float | None:
    """A dump has no loss scale. In float16, gradients that are all a large power of two apart give it away."""
    if not side.is_dump or all(tensor.dtype != "float16" for tensor in side.first.step.tensors):
        return None
    pairs = (
        (own, other.first.tensors.get(key)) for key, own in side.first.tensors.items() if key.role == "grad_output"
    )
    bits = [math.log2(own.rms / theirs.rms) for own, theirs in pairs if theirs and own.size and theirs.size]
    typical = statistics.median(bits) + math.log2(other.loss_scale) if bits else 0
    return 2.0 ** round(typical) if typical > _MIN_LOSS_SCALE_BITS else None
