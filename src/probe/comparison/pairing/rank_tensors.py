"""Names each tensor of one rank's step in a way that wrappers and recomputes don't change."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.pairing.names import Rename
from probe.comparison.pairing.readers import RankStep
from probe.comparison.tensor import Key, Tensor
from probe.storage.schema import DUMPED

FORWARD_ROLES = ("input", "output", "value", "loss")
BACKWARD_ROLES = ("grad_output", "grad_input", "gradient")
WEIGHT_ROLES = ("parameter", "buffer")
ACTIVATION_ROLES = (*FORWARD_ROLES, *BACKWARD_ROLES)
_MASTER = ".main_param"

# Sorts the tensors of a step by cause and effect.
Position = tuple[int, ...]


class Keyed:
    def __init__(self, step: RankStep, rename: Rename) -> None:
        self.step, self.rename = step, rename
        self.tensors: dict[Key, Tensor] = {}
        self.positions: dict[Key, Position] = {}
        # The name, turn and occurrence of each module call, and of each call of `probe.save` or backward.
        self.places: dict[int, tuple[str, int, int]] = {}
        # The calls that no module encloses, each with its turn.
        self.outermost: dict[int, int] = {}
        self.trained_turns: set[int] = set()
        self._counts: Counter[Any] = Counter()
        self._first_calls: dict[str, int] = {}
        self._place_calls()
        self._place_recomputes()
        # A dump of operators alone has nothing else to compare, and there the job's own calls are named.
        self.has_only_operators = step.ended_by == DUMPED and all(
            each["kind"] != "module" for each in step.calls.values()
        )
        if self.has_only_operators:
            self._place_operators()
        for tensor in step.tensors:
            if tensor.kind == "parameter":
                self._add_of_parameter(tensor)
            elif tensor.kind == "clip":
                self._add_counted(tensor, "clip", "total_norm", (1, self._after(tensor.seq), 1))
            elif tensor.call in self.places and tensor.kind == "op" and tensor.phase == "backward":
                role = "grad_output" if tensor.role == "input" else "grad_input"
                self._add_of_call(dataclasses.replace(tensor, role=role))
            elif tensor.call in self.places and tensor.role in ACTIVATION_ROLES:
                self._add_of_call(tensor)

    @property
    def parameter_names(self) -> frozenset[str]:
        return frozenset(key.name for key in self.tensors if key.role == "parameter")

    def having(self, role: str) -> list[Tensor]:
        return [tensor for tensor in self.step.tensors if tensor.role == role]

    def arguments(self, *kinds: str) -> Iterator[tuple[Row, Any]]:
        calls = (call for call in self.step.calls.values() if call["kind"] in kinds)
        return ((call, json.loads(call["arguments"] or "null")) for call in calls)

    def enclosing(self, call: int) -> Row | None:
        """The module call that a call is made in."""
        calls = self.step.calls
        parent = calls.get(calls[call]["parent"]) if call in calls else None
        while parent is not None and parent["kind"] != "module":
            parent = calls.get(parent["parent"]) if (parent["parent"] or 0) < parent["seq"] else None
        return parent

    def _place_calls(self) -> None:
        for seq, call in self.step.calls.items():
            if call["kind"] in ("module", "saved", "backward") and call["phase"] != "recompute":
                name, outer = self.rename(call["name"]), self.enclosing(seq)
                if outer is not None and outer["seq"] in self.places:
                    turn = self.places[outer["seq"]][1]
                else:
                    turn = self.outermost[seq] = self._count(name)
                self.places[seq] = (name, turn, self._count(name, turn))
                self._first_calls.setdefault(call["name"], seq)

    def _place_operators(self) -> None:
        operators = [call for call in self.step.calls.values() if call["kind"] == "op" and call["phase"] != "recompute"]
        self.outermost = {call["seq"]: 0 for call in operators[:1]}
        for call in operators:
            place = self.places.get(call["forward_call"])
            self.places[call["seq"]] = place or (call["name"], 0, self._count(call["name"], call["phase"]))

    def _place_recomputes(self) -> None:
        """Under reentrant checkpointing, gradients belong to the recompute. Its input tells which call it repeats."""
        inputs: dict[int, int | None] = {}
        for tensor in self.step.tensors:
            if tensor.role == "input":
                inputs.setdefault(tensor.call, tensor.hash)
        originals: dict[str, list[int]] = defaultdict(list)
        for seq, call in self.step.calls.items():
            if call["kind"] == "module" and call["phase"] != "recompute":
                originals[call["name"]].append(seq)
            elif call["kind"] == "module" and (earlier := originals[call["name"]]):
                same = [each for each in earlier if inputs.get(each) == inputs.get(seq)]
                self.places[seq] = self.places[(same or earlier)[-1]]

    def _add_of_call(self, tensor: Tensor) -> None:
        name, turn, occurrence = self.places[tensor.call]
        if tensor.role in BACKWARD_ROLES:
            self.trained_turns.add(turn)
        if tensor.phase != "recompute" and (tensor.kind != "backward" or tensor.role == "loss"):
            self._add(Key(name, tensor.role, turn, occurrence, tensor.slot), tensor, (1, tensor.seq))

    def _add_of_parameter(self, tensor: Tensor) -> None:
        name, role = self.rename(tensor.name.removesuffix(_MASTER)), tensor.role
        if role in ("initial", "parameter") or (role == "buffer" and tensor.phase != "optimizer"):
            key = Key(name, "buffer" if role == "buffer" else "parameter", 0, 0, "")
            if tensor.name.endswith(_MASTER):
                self.tensors.pop(key, None)
            self._add(key, tensor, (0, tensor.seq))
        elif role == "local_grad":
            self._add_counted(tensor, name, role, (1, tensor.seq))
        elif role == "grad" or (role == "model_grad" and not self._counts[name, "grad", ""]):
            # In backward's order, so that the first one to differ is the nearest to the fault.
            self._add_counted(tensor, name, "grad", (1, tensor.call, 0, -self._first_use(tensor), tensor.seq))
        elif role in ("updated", "state", "buffer"):
            role = "updated buffer" if role == "buffer" else role
            self._add_counted(tensor, name, role, (1, tensor.call, 2, role != "state", tensor.seq))

    def _add_counted(self, tensor: Tensor, name: str, role: str, position: Position) -> None:
        self._add(Key(name, role, 0, self._count(name, role, tensor.slot), tensor.slot), tensor, position)

    def _add(self, key: Key, tensor: Tensor, position: Position) -> None:
        if key not in self.tensors and tensor.numel:
            self.tensors[key], self.positions[key] = tensor, position

    def _first_use(self, parameter: Tensor) -> int:
        module = parameter.module or ""
        while module and module not in self._first_calls:
            module = module.rpartition(".")[0]
        is_whole_model = "." not in module and parameter.module != module
        # At level `step`, the order of definition is the best guess.
        return parameter.seq if is_whole_model else self._first_calls.get(module, 0)

    def _after(self, seq: int) -> int:
        """The update that follows."""
        return next((call["seq"] for call, _ in self.arguments("update", "skip") if call["seq"] > seq), seq)

    def _count(self, *what: Any) -> int:
        self._counts[what] += 1
        return self._counts[what] - 1
