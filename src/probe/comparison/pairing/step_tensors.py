"""One run's step, over all its ranks: its stages, how its batch is split, and its tensors in order."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property

from probe.comparison.pairing import unshard
from probe.comparison.pairing.rank_tensors import BACKWARD_ROLES, FORWARD_ROLES, Keyed, Position
from probe.comparison.pairing.readers import RecordedRank
from probe.comparison.tensor import ROUNDING, Key, Tensor
from probe.storage.schema import DUMPED

# torch adds this to the norm that it clips by.
_CLIP_EPSILON = 1e-6


class StepTensors:
    def __init__(self, ranks: dict[int, Keyed]) -> None:
        self.ranks = dict(sorted(ranks.items()))
        self.recorded: dict[int, RecordedRank] = {number: each.step.rank for number, each in self.ranks.items()}
        self.first = next(iter(self.ranks.values()))

    @property
    def is_dump(self) -> bool:
        return self.first.step.ended_by == DUMPED

    @cached_property
    def stages(self) -> dict[int, int]:
        """By rank. Ranks that have most of their parameters in common are one stage of a pipeline."""
        known: list[frozenset[str]] = []
        stages = {}
        for number, keyed in self.ranks.items():
            names = keyed.parameter_names
            alike = (index for index, other in enumerate(known) if 2 * len(names & other) > min(len(names), len(other)))
            stages[number] = next(alike, len(known)) if names else 0
            known += [names] if stages[number] == len(known) else []
        return stages

    @cached_property
    def num_stages(self) -> int:
        return max(self.stages.values()) + 1

    @cached_property
    def batches(self) -> dict[int, list[tuple[int, Tensor]]]:
        """By rank of the first stage: the first input of each turn of its model."""
        found: dict[int, list[tuple[int, Tensor]]] = defaultdict(list)
        for number, keyed in self.ranks.items():
            inputs = [(key, each) for key, each in keyed.tensors.items() if key.role == "input"]
            inputs = [(key, each) for key, each in inputs if each.call in keyed.outermost]
            for key, tensor in inputs if self.stages[number] == 0 else ():
                if key.name == inputs[0][0].name and key.slot == inputs[0][0].slot:
                    found[number].append((key.turn, tensor))
        return found

    @property
    def one_of_each_stage(self) -> list[Keyed]:
        return [self.ranks[number] for number in {stage: number for number, stage in self.stages.items()}.values()]

    @property
    def layout(self) -> list[tuple[int, int, int]]:
        return [(number, self.stages[number], len(self.batches.get(number, ()))) for number in self.ranks]

    @property
    def shapes(self) -> list[list[int]]:
        """Of the ranks' batches."""
        return [turns[0][1].shape for turns in self.batches.values()]

    @property
    def sharding(self) -> set[Hashable]:
        """The layouts of the parameters."""
        parameters = (each for key, each in self.first.tensors.items() if key.role == "parameter")
        rows = (self.first.step.rank.placements.get(each.placement or 0) for each in parameters)
        return {(tuple(row["mesh_ranks"]), tuple(row["placements"])) for row in rows if row}

    @cached_property
    def rounding(self) -> float:
        """That of the coarsest type that the step has computed in."""
        types: set[str | None] = set()
        for step in (keyed.step for keyed in self.one_of_each_stage):
            types |= {tensor.dtype for tensor in step.tensors if tensor.role not in ("state", "buffer")}
            convolves = any("Conv" in row["type"].rpartition(".")[2] for row in step.rank.modules.values())
            names = ["autocast", "float32 matmul", *["float32 convolution"] * convolves]
            types |= {settings.get(name) for settings in step.rank.settings for name in names}
        return max((ROUNDING.get(each or "", 0.0) for each in types), default=0.0)

    @cached_property
    def num_turns(self) -> int:
        return max(map(len, self.batches.values()), default=0)

    @cached_property
    def trained_turns(self) -> list[int]:
        return sorted(self.first.trained_turns) or list(range(self.num_turns))

    @cached_property
    def num_batch_pieces(self) -> int:
        """Among the ranks, in one turn."""
        firsts = [(turns[0][1], 0) for turns in self.batches.values()]
        return len(unshard.distinct(unshard.assemble(firsts, self.recorded))) or 1

    @cached_property
    def loss_scale(self) -> float:
        return next((each.max for each in self.first.having("loss_scale") if each.max and each.max > 0), 1.0)

    @cached_property
    def clipping(self) -> dict[int, float] | None:
        """By rank, what its gradients were multiplied by. None unless each clipped once, by norm."""
        limits, norms = {}, []
        for number, keyed in self.ranks.items():
            calls = [given for call, given in keyed.arguments("clip") if call["name"] == "clip_grad_norm_"]
            own = keyed.having("total_norm")
            if len(calls) != 1 or len(own) != 1:
                return None
            limits[number] = calls[0].get("kwargs", {}).get("max_norm", [*calls[0]["args"], None][1])
            norms += own
        joined = unshard.assemble(((each, 0) for each in norms), self.recorded)
        totals = {rank: whole.size for whole in joined for rank in whole.ranks}
        if totals.keys() != limits.keys() or not all(isinstance(each, int | float) for each in limits.values()):
            return None
        factors = {rank: min(1.0, limit / (totals[rank] + _CLIP_EPSILON)) for rank, limit in limits.items()}
        return factors if all(0 < factor < math.inf for factor in factors.values()) else None

    @cached_property
    def order(self) -> dict[Key, Position]:
        positions: dict[Key, Position] = {}
        for number, keyed in self.ranks.items():
            stage = self.stages[number]
            for key, position in keyed.positions.items():
                if self.num_stages > 1:
                    position = _across_stages(key, position, stage)
                if key not in positions or (self.num_stages > 1 and key.role in ("output", "grad_output")):
                    positions[key] = position
        return positions

    def named(self, role: str) -> dict[str, Tensor]:
        """One tensor for each name, from whichever rank."""
        return {
            key.name: each for keyed in self.ranks.values() for key, each in keyed.tensors.items() if key.role == role
        }

    def holders(self, key: Key) -> list[int]:
        """A module that spans stages takes its input on the first, and gives its output on the last."""
        numbers = [number for number, keyed in self.ranks.items() if key in keyed.tensors]
        if self.num_stages > 1 and key.name in self.spanning:
            stage = self.spanning[key.name][key.role in ("output", "grad_output")]
            return [number for number in numbers if self.stages[number] == stage]
        return numbers

    @cached_property
    def spanning(self) -> dict[str, tuple[int, int]]:
        """The modules that hold parameters on several stages, with the first and the last of these."""
        found: dict[str, set[int]] = defaultdict(set)
        for stage, keyed in enumerate(self.one_of_each_stage):
            for name in keyed.parameter_names:
                while name := name.rpartition(".")[0]:
                    found[name].add(stage)
        return {name: (min(stages), max(stages)) for name, stages in found.items() if len(stages) > 1}


def _across_stages(key: Key, position: Position, stage: int) -> Position:
    if key.role in FORWARD_ROLES:
        return 1, 0, stage, *position[1:]
    if key.role in (*BACKWARD_ROLES, "local_grad"):
        return 1, 1, -stage, *position[1:]
    return (0, stage, *position[1:]) if position[0] == 0 else (1, 2, position[2], -stage, *position[3:])
