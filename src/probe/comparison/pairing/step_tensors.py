"""One step of one run, over all its ranks: its pipeline stages, how its batch is split, and its tensors in order."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

from probe.comparison.pairing import unshard
from probe.comparison.pairing.rank_tensors import AT_START, IN_STEP, Position, RankTensors, call_arguments
from probe.comparison.pairing.readers import RankReader
from probe.comparison.tensor import BACKWARD_ROLES, FORWARD_ROLES, ROUNDING_ERROR, RecordedTensor, TensorKey
from probe.storage.schema import DUMPED

# torch adds this to the norm that it clips by.
_CLIP_EPSILON = 1e-6
# A module that spans pipeline stages has these on its last stage, and all else on its first.
_LAST_STAGE_ROLES = ("output", "grad_output")
_FORWARD, _BACKWARD, _UPDATE = range(3)


class RankLayout(NamedTuple):
    """A rank's share of a step's work."""

    rank: int
    stage: int
    num_microbatches: int


class StepTensors:
    """The tensors of all ranks in one step of one run, and what they tell about its parallel layout."""

    def __init__(self, ranks: dict[int, RankTensors]) -> None:
        self.ranks = dict(sorted(ranks.items()))
        self.first_rank = next(iter(self.ranks.values()))
        self.readers: dict[int, RankReader] = {rank: tensors.step.reader for rank, tensors in self.ranks.items()}
        # Whether it is imported from another tool's dump.
        self.is_dump = self.first_rank.step.ended_by == DUMPED

    @property
    def skipped_update(self) -> bool:
        """Whether a loss scaler has skipped the optimizer's update on any rank."""
        return any(tensors.step.ended_by == "skip" for tensors in self.ranks.values())

    @cached_property
    def stages(self) -> dict[int, int]:
        """Each rank's pipeline stage. Ranks that have most of their parameters in common are one stage."""
        names_by_stage: list[frozenset[str]] = []
        stages = {}
        for rank, tensors in self.ranks.items():
            stages[rank] = _find_stage(tensors.parameter_names, names_by_stage)
            if stages[rank] == len(names_by_stage):
                names_by_stage.append(tensors.parameter_names)
        return stages

    @cached_property
    def num_stages(self) -> int:
        return max(self.stages.values()) + 1

    @property
    def one_rank_per_stage(self) -> list[RankTensors]:
        by_stage = {stage: self.ranks[rank] for rank, stage in self.stages.items()}
        return list(by_stage.values())

    @cached_property
    def model_inputs(self) -> dict[int, list[RecordedTensor]]:
        """By rank of the first stage: the model's first input in each microbatch."""
        by_rank = {}
        for rank, tensors in self.ranks.items():
            if self.stages[rank] != 0:
                continue
            inputs = _model_inputs(tensors)
            if inputs:
                by_rank[rank] = inputs
        return by_rank

    @property
    def layout(self) -> list[RankLayout]:
        return [RankLayout(rank, self.stages[rank], len(self.model_inputs.get(rank, ()))) for rank in self.ranks]

    @property
    def batch_shapes(self) -> list[list[int]]:
        """The shape of each rank's first microbatch."""
        return [inputs[0].shape for inputs in self.model_inputs.values()]

    @property
    def sharding(self) -> set[Hashable]:
        """The device meshes and placements that the parameters have."""
        placements = self.first_rank.step.reader.placements
        sharding: set[Hashable] = set()
        for parameter in self.first_rank.parameters.values():
            placement = placements.get(parameter.placement or 0)
            if placement:
                sharding.add((tuple(placement["mesh_ranks"]), tuple(placement["placements"])))
        return sharding

    @cached_property
    def rounding_error(self) -> float:
        """That of the lowest precision that the step has computed in."""
        dtypes: set[str | None] = set()
        for tensors in self.one_rank_per_stage:
            dtypes |= {tensor.dtype for tensor in tensors.step.tensors if tensor.role not in ("state", "buffer")}
            dtypes |= _compute_dtypes(tensors.step.reader)
        return max((ROUNDING_ERROR.get(dtype or "", 0.0) for dtype in dtypes), default=0.0)

    @cached_property
    def num_microbatches(self) -> int:
        return max(map(len, self.model_inputs.values()), default=0)

    @cached_property
    def trained_microbatches(self) -> list[int]:
        """Those with a backward pass, or all if none has one."""
        return sorted(self.first_rank.trained_microbatches) or list(range(self.num_microbatches))

    @cached_property
    def data_parallel_size(self) -> int:
        """How many different inputs the ranks have in the first microbatch."""
        first_inputs = [(inputs[0], 0) for inputs in self.model_inputs.values()]
        return len(unshard.distinct(unshard.assemble(first_inputs, self.readers))) or 1

    @cached_property
    def loss_scale(self) -> float:
        for tensor in self.first_rank.with_role("loss_scale"):
            if tensor.max and tensor.max > 0:
                return tensor.max
        return 1.0

    @cached_property
    def clip_factors(self) -> dict[int, float] | None:
        """By rank, what clipping has multiplied its gradients by. None unless each rank clipped once, by norm."""
        max_norms = {}
        norm_records = []
        for rank, tensors in self.ranks.items():
            calls = [call for call in tensors.calls_of_kind("clip") if call["name"] == "clip_grad_norm_"]
            norms = tensors.with_role("total_norm")
            if len(calls) != 1 or len(norms) != 1:
                return None
            max_norms[rank] = _max_norm(call_arguments(calls[0]))
            norm_records.append((norms[0], 0))

        total_norms: dict[int, float] = {}
        for norm in unshard.assemble(norm_records, self.readers):
            total_norms |= dict.fromkeys(norm.ranks, norm.magnitude)
        if total_norms.keys() != max_norms.keys():
            return None

        factors = {}
        for rank, max_norm in max_norms.items():
            if not isinstance(max_norm, int | float):
                return None
            factors[rank] = min(1.0, max_norm / (total_norms[rank] + _CLIP_EPSILON))
            if not 0 < factors[rank] < math.inf:
                return None
        return factors

    @cached_property
    def positions(self) -> dict[TensorKey, Position]:
        """Every key of the step, with its place in the order of cause and effect."""
        is_pipeline = self.num_stages > 1
        positions: dict[TensorKey, Position] = {}
        for rank, tensors in self.ranks.items():
            stage = self.stages[rank]
            for key, position in tensors.positions.items():
                if is_pipeline:
                    position = _position_in_pipeline(key, position, stage)
                if key not in positions or (is_pipeline and key.role in _LAST_STAGE_ROLES):
                    positions[key] = position
        return positions

    def by_name(self, role: str) -> dict[str, RecordedTensor]:
        """One tensor with this role for each name, from whichever rank."""
        by_name = {}
        for tensors in self.ranks.values():
            for key, tensor in tensors.tensors.items():
                if key.role == role:
                    by_name[key.name] = tensor
        return by_name

    def ranks_with(self, key: TensorKey) -> list[int]:
        """A module that spans stages takes its input on the first, and gives its output on the last."""
        ranks = [rank for rank, tensors in self.ranks.items() if key in tensors.tensors]
        if self.num_stages == 1 or key.name not in self._stage_spans:
            return ranks
        first_stage, last_stage = self._stage_spans[key.name]
        stage = last_stage if key.role in _LAST_STAGE_ROLES else first_stage
        return [rank for rank in ranks if self.stages[rank] == stage]

    def any_tensor(self, key: TensorKey) -> RecordedTensor:
        """The tensor with this key on the first rank that has it."""
        return self.ranks[self.ranks_with(key)[0]].tensors[key]

    @cached_property
    def _stage_spans(self) -> dict[str, tuple[int, int]]:
        """The modules that hold parameters on several stages, with the first and the last of these."""
        stages_by_module: dict[str, set[int]] = defaultdict(set)
        for stage, tensors in enumerate(self.one_rank_per_stage):
            for name in tensors.parameter_names:
                module = name.rpartition(".")[0]
                while module:
                    stages_by_module[module].add(stage)
                    module = module.rpartition(".")[0]
        return {module: (min(stages), max(stages)) for module, stages in stages_by_module.items() if len(stages) > 1}


def _find_stage(names: frozenset[str], names_by_stage: list[frozenset[str]]) -> int:
    """The stage that has most of these parameters, or else the next new one."""
    if not names:
        return 0
    for stage, stage_names in enumerate(names_by_stage):
        if 2 * len(names & stage_names) > min(len(names), len(stage_names)):
            return stage
    return len(names_by_stage)


def _model_inputs(tensors: RankTensors) -> list[RecordedTensor]:
    """The step's first input of an outermost module, and the same argument in that module's later calls."""
    first_key = None
    inputs = []
    for key, tensor in tensors.tensors.items():
        if key.role != "input" or tensor.call not in tensors.outermost_calls:
            continue
        first_key = first_key or key
        if key.name == first_key.name and key.slot == first_key.slot:
            inputs.append(tensor)
    return inputs


def _compute_dtypes(reader: RankReader) -> set[str | None]:
    """The precisions that the framework's settings choose inside operators, which no tensor's dtype shows."""
    names = ["autocast", "float32 matmul"]
    if any("Conv" in reader.module_class(module) for module in reader.modules):
        names.append("float32 convolution")
    dtypes: set[str | None] = set()
    for settings in reader.settings:
        dtypes.update(map(settings.get, names))
    return dtypes


def _max_norm(arguments: dict[str, Any]) -> Any:
    """From the arguments of `clip_grad_norm_(parameters, max_norm)`."""
    if len(arguments["args"]) > 1:
        return arguments["args"][1]
    return arguments.get("kwargs", {}).get("max_norm")


def _position_in_pipeline(key: TensorKey, position: Position, stage: int) -> Position:
    """Forward goes through the stages in order. Backward and the gradients that it leaves go in reverse."""
    if key.role in FORWARD_ROLES:
        return IN_STEP, _FORWARD, stage, *position[1:]
    if key.role in BACKWARD_ROLES or key.role == "local_grad":
        return IN_STEP, _BACKWARD, -stage, *position[1:]
    if position[0] == AT_START:
        return AT_START, stage, *position[1:]
    part_of_update = position[2]
    return IN_STEP, _UPDATE, part_of_update, -stage, *position[3:]
