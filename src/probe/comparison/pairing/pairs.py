"""Pairs the tensors of one step of two runs, whatever their parallel layouts."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from probe.comparison.pairing import infer_layout, loss_scale, unshard
from probe.comparison.pairing.step_tensors import StepTensors
from probe.comparison.pairing.unshard import MicrobatchRecord
from probe.comparison.tensor import ACTIVATION_ROLES, BACKWARD_ROLES, RecordedTensor, TensorKey, TensorPair

ONLY_IN_RUN = "only in the run"
ONLY_IN_REFERENCE = "only in the reference"
_ONLY_CHECKSUM = "one has only a checksum"
_SIZES_DONT_FIT = "the pieces don't add up to one size"

# What differs by design when the ranks or the microbatches share out the batch differently.
_BATCH_DEPENDENT_ROLES = (*BACKWARD_ROLES, "loss", "updated buffer")
# What two ranks with the same data agree on, however their parameters are sharded.
_UNSHARDED_ROLES = (*ACTIVATION_ROLES, "updated buffer", "buffer")
_LOSS_SCALED_ROLES = (*BACKWARD_ROLES, "loss", "local_grad")

# For each key that the two runs may share, the keys that it has in one of them: one for each microbatch that it joins.
_KeyGroups = dict[TensorKey, list[TensorKey]]


class Unmatched(NamedTuple):
    """A tensor that has no partner in the other run."""

    name: str
    role: str
    slot: str
    reason: str


class StepPairing:
    """Matches the tensors of one step. `unmatched` and the counts are complete once `pairs` is exhausted."""

    def __init__(self, run: StepTensors, reference: StepTensors) -> None:
        self.run = run
        self.reference = reference
        self.unmatched: list[Unmatched] = []
        # Of the keys that could have a partner: how many the run with fewer has, and how many have found one.
        self.num_matchable = 0
        self.num_matched = 0

        self._is_sharded_alike = _is_sharded_alike(run, reference)
        # Whether each rank computes what the same rank of the other run does.
        self.is_rank_by_rank = _is_rank_by_rank(run, reference, self._is_sharded_alike)
        has_same_microbatches = len(run.trained_microbatches) == len(reference.trained_microbatches)
        has_full_batches = run.data_parallel_size == reference.data_parallel_size == 1
        # Whether the two runs share out the batch differently, among ranks or microbatches.
        self.splits_batch = not self.is_rank_by_rank and not (has_same_microbatches and has_full_batches)

        run.loss_scale = loss_scale.infer_for_dump(run, reference) or run.loss_scale
        reference.loss_scale = loss_scale.infer_for_dump(reference, run) or reference.loss_scale
        self._gradient_scales = {
            run: loss_scale.left_in_gradients(run, reference),
            reference: loss_scale.left_in_gradients(reference, run),
        }

    @property
    def has_dump(self) -> bool:
        return self.run.is_dump or self.reference.is_dump

    def pairs(self) -> Iterator[list[TensorPair]]:
        """The pairs of one key at a time, causes before their effects. Ranks that differ make several pairs."""
        run_keys = self._key_groups(self.run)
        reference_keys = self._key_groups(self.reference)
        self.num_matchable = min(len(run_keys), len(reference_keys))
        partners = self._match_keys(run_keys, reference_keys)

        if self.run.num_stages == 1 and (self.reference.num_stages > 1 or self.is_rank_by_rank):
            ordered = sorted(partners, key=lambda key: self.run.positions[run_keys[key][0]])
        else:
            ordered = sorted(partners, key=lambda key: self.reference.positions[reference_keys[partners[key]][0]])

        for key in ordered:
            self.num_matched += 1
            pairs = self._pair(key, run_keys[key], reference_keys[partners[key]])
            for pair in pairs:
                _drop_positions_if_transposed(pair)
            run_key = run_keys[key][0]
            if any(pair.run.has_only_checksum != pair.reference.has_only_checksum for pair in pairs):
                self._add_unmatched(self.run, run_key, _ONLY_CHECKSUM)
            elif pairs:
                yield pairs
            elif self.run.any_tensor(run_key).numel > 1:  # a scalar, such as one microbatch's loss, has no shards
                self._add_unmatched(self.run, run_key, _SIZES_DONT_FIT)

        for key in run_keys.keys() - partners.keys():
            self._add_unmatched(self.run, run_keys[key][0], ONLY_IN_RUN)
        for key in reference_keys.keys() - set(partners.values()):
            self._add_unmatched(self.reference, reference_keys[key][0], ONLY_IN_REFERENCE)

    def caller_of(self, pair: TensorPair) -> str | None:
        """The module that made the call which the pair belongs to."""
        call = self.run.ranks[pair.run.rank].enclosing_module_call(pair.run.call)
        if call is None:
            return None
        return call["name"]

    def is_data(self, pair: TensorPair) -> bool:
        """Whether it is an input of the step's first model, on the first pipeline stage."""
        if pair.key.role != "input":
            return False
        tensor = pair.run
        rank_tensors = self.run.ranks[tensor.rank]
        outermost_calls = rank_tensors.outermost_calls
        if tensor.call not in outermost_calls or self.run.stages[tensor.rank] != 0:
            return False
        first_call = rank_tensors.step.calls[next(iter(outermost_calls))]
        if tensor.name != first_call["name"]:
            return False
        # A float input of a later call may be computed from an earlier output.
        return not tensor.is_float or outermost_calls[tensor.call] == 0

    def unscale_factor(self, step: StepTensors, key: TensorKey, rank: int) -> float:
        """The factor that undoes the loss scale, and the clipping that would spread one gradient's fault to all."""
        if key.role == "grad":
            clip_factor = 1.0
            if step.clip_factors and self.run.clip_factors and self.reference.clip_factors:
                clip_factor = step.clip_factors[rank]
            return 1 / clip_factor / self._gradient_scales[step]
        if key.role in _LOSS_SCALED_ROLES:
            return 1 / step.loss_scale
        return 1.0

    def _key_groups(self, step: StepTensors) -> _KeyGroups:
        """Where one run evaluates in between and the other doesn't, only the microbatches that train are counted."""
        keeps_numbers = self.run.num_microbatches == self.reference.num_microbatches and not self.splits_batch
        if self.splits_batch:
            renumbered = dict.fromkeys(step.trained_microbatches, 0)
        else:
            renumbered = {microbatch: index for index, microbatch in enumerate(step.trained_microbatches)}
        skipped_roles = self._incomparable_roles(step)

        groups: _KeyGroups = defaultdict(list)
        for key in step.positions:
            if key.role in skipped_roles or not step.ranks_with(key):
                continue
            if keeps_numbers or key.role not in ACTIVATION_ROLES or key.role == "loss":
                groups[key].append(key)
            elif key.microbatch in renumbered:
                groups[key._replace(microbatch=renumbered[key.microbatch])].append(key)
        return groups

    def _incomparable_roles(self, step: StepTensors) -> set[str]:
        roles: set[str] = set()
        has_local_gradients = len(step.ranks) > 1 or (self.run.is_dump and self.reference.is_dump)
        if not (has_local_gradients and self.is_rank_by_rank and self._is_sharded_alike):
            roles.add("local_grad")
        if self.run.is_dump != self.reference.is_dump:
            # A dump has one module's share of an input's gradient, and a run has all of it.
            roles.add("grad_input")
        if self.splits_batch:
            roles.update(_BATCH_DEPENDENT_ROLES)
        return roles

    def _match_keys(self, run_keys: _KeyGroups, reference_keys: _KeyGroups) -> dict[TensorKey, TensorKey]:
        """One run may pass by name what the other passes by position, so the slots left over go by their order."""
        partners = {key: key for key in run_keys if key in reference_keys}
        leftovers: dict[TensorKey, list[TensorKey]] = defaultdict(list)
        for key in reference_keys:
            if key not in run_keys and key.role in ACTIVATION_ROLES:
                leftovers[key._replace(slot="")].append(key)
        if not leftovers:
            return partners

        for key in run_keys:
            if key in reference_keys:
                continue
            tensor = self.run.any_tensor(run_keys[key][0])
            candidates = leftovers[key._replace(slot="")]
            for candidate in candidates:
                if key.slot.isidentifier() and candidate.slot.isidentifier():
                    continue  # two different keyword arguments
                if self._may_be_same(tensor, self.reference.any_tensor(reference_keys[candidate][0])):
                    partners[key] = candidate
                    candidates.remove(candidate)
                    break
        return partners

    def _may_be_same(self, run: RecordedTensor, reference: RecordedTensor) -> bool:
        if run.is_float != reference.is_float or len(run.shape) != len(reference.shape):
            return False
        if self.splits_batch:
            return run.shape[1:] == reference.shape[1:]
        return run.shape == reference.shape

    def _pair(self, key: TensorKey, run_keys: list[TensorKey], reference_keys: list[TensorKey]) -> list[TensorPair]:
        run_records = self._unscaled_records(self.run, run_keys)
        reference_records = self._unscaled_records(self.reference, reference_keys)
        if self.is_rank_by_rank and (self._is_sharded_alike or key.role in _UNSHARDED_ROLES):
            pairs = _pair_by_rank(key, run_records, reference_records)
            if pairs is not None:
                return pairs

        run = unshard.assemble(run_records, self.run.readers)
        reference = unshard.assemble(reference_records, self.reference.readers)
        if not run or not reference:
            return []
        first_record, _ = run_records[0]
        is_model_input = first_record in self.run.model_inputs.get(first_record.rank, ())
        return infer_layout.pair_across_layouts(
            key, run, reference, splits_batch=self.splits_batch, is_model_input=is_model_input
        )

    def _unscaled_records(self, step: StepTensors, keys: list[TensorKey]) -> list[MicrobatchRecord]:
        records = []
        for key in keys:
            for rank in step.ranks_with(key):
                factor = self.unscale_factor(step, key, rank)
                records.append((step.ranks[rank].tensors[key].scaled(factor), key.microbatch))
        return records

    def _add_unmatched(self, step: StepTensors, key: TensorKey, reason: str) -> None:
        self.unmatched.append(Unmatched(step.any_tensor(key).name, key.role, key.slot, reason))


def _is_sharded_alike(run: StepTensors, reference: StepTensors) -> bool:
    if run.sharding != reference.sharding:
        return False
    if len(run.ranks) == 1:
        return True
    # One run may still shard its weights by hand. A single other shape is a changed model.
    reference_parameters = reference.first_rank.parameters
    num_other_shapes = 0
    for key, parameter in run.first_rank.parameters.items():
        if key in reference_parameters and parameter.shape != reference_parameters[key].shape:
            num_other_shapes += 1
    return num_other_shapes <= 1


def _is_rank_by_rank(run: StepTensors, reference: StepTensors, is_sharded_alike: bool) -> bool:
    if run.layout != reference.layout:
        return False
    is_only_data_parallel = all(step.data_parallel_size == len(step.ranks) for step in (run, reference))
    if not is_sharded_alike and not is_only_data_parallel:
        return False
    return run.data_parallel_size == reference.data_parallel_size or run.batch_shapes == reference.batch_shapes


def _pair_by_rank(
    key: TensorKey, run_records: list[MicrobatchRecord], reference_records: list[MicrobatchRecord]
) -> list[TensorPair] | None:
    """Ranks with the same values share a pair. None if only one run has taken its sketches at global positions."""
    reference_by_rank = {record.rank: record for record, _ in reference_records}
    pairs: dict[Hashable, TensorPair] = {}
    for run, _ in run_records:
        reference = reference_by_rank.get(run.rank)
        if reference is None:
            continue
        values = (run.hash, reference.hash, run.norm, reference.norm)
        if values not in pairs:
            if run.global_positions != reference.global_positions:
                return None
            pairs[values] = TensorPair(key, run, reference, [])
        pairs[values].ranks.append(run.rank)
    return list(pairs.values())


def _drop_positions_if_transposed(pair: TensorPair) -> None:
    """A port may keep its weights transposed, or its channels last. Positions then don't correspond."""
    if pair.run.shape == pair.reference.shape or pair.run.hash == pair.reference.hash:
        return
    run_shape = [size for size in pair.run.shape if size != 1]
    reference_shape = [size for size in pair.reference.shape if size != 1]
    if run_shape != reference_shape and sorted(run_shape) == sorted(reference_shape):
        pair.run = replace(pair.run, sketch=None, hash=None)
        pair.reference = replace(pair.reference, sketch=None, hash=None)
