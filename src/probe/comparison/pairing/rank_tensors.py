"""Gives each tensor of one rank's step a key that wrappers and activation checkpointing don't change."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from probe.analysis.ingest.rank_updates import Row
from probe.comparison.pairing.names import Rename
from probe.comparison.pairing.readers import RankStep
from probe.comparison.tensor import ACTIVATION_ROLES, BACKWARD_ROLES, RecordedTensor, TensorKey
from probe.storage.schema import DUMPED

_MASTER_WEIGHT_SUFFIX = ".main_param"

# A sort key that puts the tensors of a step in the order of cause and effect. It is one of:
#   (AT_START, seq)                                    for weights as the step begins,
#   (IN_STEP, seq)                                     for activations and their gradients,
#   (IN_STEP, the update's seq, a part of it, ...)     for what an optimizer reads and writes.
Position = tuple[int, ...]
AT_START, IN_STEP = range(2)
_GRADIENTS, _CLIPPING, _RESULTS = range(3)


class CallKey(NamedTuple):
    """Identifies a call within a step, in the same way in both runs. The fields are those of `TensorKey`."""

    name: str
    microbatch: int
    occurrence: int


class RankTensors:
    """The tensors of one rank's step, by key."""

    def __init__(self, step: RankStep, rename: Rename) -> None:
        self.step = step
        self.tensors: dict[TensorKey, RecordedTensor] = {}
        self.positions: dict[TensorKey, Position] = {}
        # By `seq`, for each call of a module, of `probe.save` and of backward.
        self.call_keys: dict[int, CallKey] = {}
        # The microbatch of each call that no module encloses, by `seq`.
        self.outermost_calls: dict[int, int] = {}
        # The microbatches that have a backward pass.
        self.trained_microbatches: set[int] = set()
        # A dump of operators alone has nothing else to compare, and there the job's own calls are named.
        self.has_only_operators = step.ended_by == DUMPED and not any(self.calls_of_kind("module"))
        self._rename = rename
        self._counts: Counter[Hashable] = Counter()
        # The `seq` of each module's first call.
        self._first_calls: dict[str, int] = {}

        self._key_calls()
        self._key_recomputes()
        if self.has_only_operators:
            self._key_operators()
        self._key_tensors()

    @cached_property
    def parameters(self) -> dict[TensorKey, RecordedTensor]:
        return {key: tensor for key, tensor in self.tensors.items() if key.role == "parameter"}

    @cached_property
    def parameter_names(self) -> frozenset[str]:
        return frozenset(key.name for key in self.parameters)

    def with_role(self, role: str) -> list[RecordedTensor]:
        """All records with this role, also those that have no key."""
        return [tensor for tensor in self.step.tensors if tensor.role == role]

    def calls_of_kind(self, *kinds: str) -> Iterator[Row]:
        return (call for call in self.step.calls.values() if call["kind"] in kinds)

    def enclosing_module_call(self, seq: int) -> Row | None:
        """The module call that the call `seq` is made in."""
        calls = self.step.calls
        if seq not in calls:
            return None
        parent = calls.get(calls[seq]["parent"])
        while parent is not None and parent["kind"] != "module":
            if (parent["parent"] or 0) >= parent["seq"]:
                return None  # a damaged file must not make this loop endless
            parent = calls.get(parent["parent"])
        return parent

    def _key_calls(self) -> None:
        for seq, call in self.step.calls.items():
            if call["kind"] not in ("module", "saved", "backward") or call["phase"] == "recompute":
                continue
            name = self._rename(call["name"])
            outer = self.enclosing_module_call(seq)
            if outer is not None and outer["seq"] in self.call_keys:
                microbatch = self.call_keys[outer["seq"]].microbatch
            else:
                microbatch = self._next_index(name)
                self.outermost_calls[seq] = microbatch
            self.call_keys[seq] = CallKey(name, microbatch, self._next_index(name, microbatch))
            self._first_calls.setdefault(call["name"], seq)

    def _key_recomputes(self) -> None:
        """Under reentrant checkpointing, gradients belong to the recompute. Its input tells which call it repeats."""
        input_hashes: dict[int, int | None] = {}
        for tensor in self.step.tensors:
            if tensor.role == "input":
                input_hashes.setdefault(tensor.call, tensor.hash)
        originals_by_name: dict[str, list[int]] = defaultdict(list)
        for seq, call in self.step.calls.items():
            if call["kind"] != "module":
                continue
            originals = originals_by_name[call["name"]]
            if call["phase"] != "recompute":
                originals.append(seq)
            elif originals:
                same_input = [original for original in originals if input_hashes.get(original) == input_hashes.get(seq)]
                repeated = (same_input or originals)[-1]
                self.call_keys[seq] = self.call_keys[repeated]

    def _key_operators(self) -> None:
        """The first operator stands in for the model. An operator of backward gets the key of its forward call."""
        self.outermost_calls = {}
        for call in self.calls_of_kind("op"):
            if call["phase"] == "recompute":
                continue
            if not self.outermost_calls:
                self.outermost_calls[call["seq"]] = 0
            key = self.call_keys.get(call["forward_call"])
            if key is None:
                key = CallKey(call["name"], 0, self._next_index(call["name"], call["phase"]))
            self.call_keys[call["seq"]] = key

    def _key_tensors(self) -> None:
        for tensor in self.step.tensors:
            if tensor.kind == "parameter":
                self._add_parameter_tensor(tensor)
            elif tensor.kind == "clip":
                self._add_numbered(tensor, "clip", "total_norm", (IN_STEP, self._next_update(tensor.seq), _CLIPPING))
            elif tensor.call not in self.call_keys:
                continue
            elif tensor.kind == "op" and tensor.phase == "backward":
                role = "grad_output" if tensor.role == "input" else "grad_input"
                self._add_activation(dataclasses.replace(tensor, role=role))
            elif tensor.role in ACTIVATION_ROLES:
                self._add_activation(tensor)

    def _add_activation(self, tensor: RecordedTensor) -> None:
        name, microbatch, occurrence = self.call_keys[tensor.call]
        if tensor.role in BACKWARD_ROLES:
            self.trained_microbatches.add(microbatch)
        if tensor.phase == "recompute" or (tensor.kind == "backward" and tensor.role != "loss"):
            return
        self._add(TensorKey(name, tensor.role, microbatch, occurrence, tensor.slot), tensor, (IN_STEP, tensor.seq))

    def _add_parameter_tensor(self, tensor: RecordedTensor) -> None:
        """A parameter or a buffer, or a parameter's gradient, optimizer state or updated value."""
        name = self._rename(tensor.name.removesuffix(_MASTER_WEIGHT_SUFFIX))
        role = tensor.role
        if role in ("initial", "parameter"):
            self._add_weight(tensor, name, "parameter")
        elif role == "buffer" and tensor.phase != "optimizer":
            self._add_weight(tensor, name, "buffer")
        elif role == "local_grad":
            self._add_numbered(tensor, name, role, (IN_STEP, tensor.seq))
        elif role == "grad" or (role == "model_grad" and not self._counts[name, "grad", ""]):
            # In backward's order, so that the first one to differ is the nearest to the fault.
            position = (IN_STEP, tensor.call, _GRADIENTS, -self._first_use(tensor), tensor.seq)
            self._add_numbered(tensor, name, "grad", position)
        elif role in ("state", "updated", "buffer"):
            # The optimizer's state comes before the values that are computed from it.
            position = (IN_STEP, tensor.call, _RESULTS, role != "state", tensor.seq)
            if role == "buffer":
                role = "updated buffer"
            self._add_numbered(tensor, name, role, position)

    def _add_weight(self, tensor: RecordedTensor, name: str, role: str) -> None:
        key = TensorKey(name, role, 0, 0, "")
        if tensor.name.endswith(_MASTER_WEIGHT_SUFFIX):
            # The master weight replaces its low-precision copy.
            self.tensors.pop(key, None)
        self._add(key, tensor, (AT_START, tensor.seq))

    def _add_numbered(self, tensor: RecordedTensor, name: str, role: str, position: Position) -> None:
        occurrence = self._next_index(name, role, tensor.slot)
        self._add(TensorKey(name, role, 0, occurrence, tensor.slot), tensor, position)

    def _add(self, key: TensorKey, tensor: RecordedTensor, position: Position) -> None:
        if key not in self.tensors and tensor.numel:
            self.tensors[key] = tensor
            self.positions[key] = position

    def _first_use(self, parameter: RecordedTensor) -> int:
        """The `seq` of the first call of the innermost recorded module that holds the parameter."""
        module = parameter.module or ""
        while module and module not in self._first_calls:
            module = module.rpartition(".")[0]
        if "." not in module and parameter.module != module:
            # Only the whole model is recorded, as at level `step`. The order of definition is the best guess.
            return parameter.seq
        return self._first_calls.get(module, 0)

    def _next_update(self, seq: int) -> int:
        """The `seq` of the optimizer's next update, or `seq` itself if none follows."""
        for call in self.calls_of_kind("update", "skip"):
            if call["seq"] > seq:
                return call["seq"]
        return seq

    def _next_index(self, *counted: Hashable) -> int:
        """How many times it has been called with these arguments before."""
        index = self._counts[counted]
        self._counts[counted] = index + 1
        return index


def call_arguments(call: Row) -> Any:
    """The recorded arguments of a call, or None."""
    return json.loads(call["arguments"] or "null")
