"""Dispatch modes that tell the layers of a compiled graph apart, with no tap in it and none of its metadata.

A compiler leaves most matrix products and convolutions to torch's own operators, which a mode sees. The bits of the
weight that one is given tell which layer it is, even after a cast.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from probe.storage.events import LayerTensor
from probe.worker_hooks.torch.arguments import tensors_in
from probe.worker_hooks.torch.hooks.operator_info import OperatorInfo
from probe.worker_hooks.torch.redispatch import call_operator
from probe.worker_hooks.torch.step_replay.modes import GuardMode, Place, read_by
from probe.worker_hooks.torch.step_replay.origins import Fingerprint, Inspector, Values, floats_in


class Sighting(NamedTuple):
    """A tensor that has gone into a layer of a compiled graph, or come out of it."""

    tensor: LayerTensor
    storage: int
    values: Values


class LayerNamesMode(GuardMode):
    """Learns from an eager pass which module uses each weight."""

    def __init__(
        self, inspector: Inspector, locate: Callable[[FrameType], Place], parameters: Iterable[torch.Tensor]
    ) -> None:
        super().__init__(inspector)
        self._locate = locate
        # The storages of parameters, and of what is computed from them alone, such as autocast's copies.
        self._weights = set(map(inspector.storage_id, parameters))
        self._users: dict[Fingerprint, set[str | None]] = defaultdict(set)
        # Of the layers that meet a non-finite value in this pass too, where it does no harm.
        self._unreliable: set[Fingerprint] = set()

    def layers(self) -> dict[Fingerprint, str]:
        """By the weight, for those that only one module uses."""
        layers = {}
        for weight, (user, *others) in self._users.items():
            if user is not None and not others and weight not in self._unreliable:
                layers[weight] = user
        return layers

    def _run(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = call_operator(operator.function, args, kwargs)
        if operator.is_view:
            return output
        given = tensors_in((args, kwargs))
        results = set(map(self._inspector.storage_id, tensors_in(output)))
        if given and all(map(self._is_weight, given)):
            self._weights |= results
            return output
        self._weights -= results
        if operator.computes:
            self._note_layer(_matrices(operator, args, kwargs), output)
        return output

    def _note_layer(self, matrices: list[torch.Tensor], output: Any) -> None:
        weights = list(filter(self._is_weight, matrices))
        if len(weights) != 1 or len(matrices) == 1:
            return
        weight = self._inspector.values(weights[0]).fingerprint
        module, _ = self._locate(sys._getframe())
        self._users[weight].add(module)
        if not self._inspector.are_finite((matrices, output)):
            self._unreliable.add(weight)

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        return self._inspector.storage_id(tensor) in self._weights


class LayerValuesMode(GuardMode):
    """Reads what goes in and out of each known layer, while compiled graphs run."""

    def __init__(self, inspector: Inspector, layers: dict[Fingerprint, str]) -> None:
        super().__init__(inspector)
        # In order.
        self.sightings: list[Sighting] = []
        self._layers = layers
        self._weight_sizes = {weight.numel for weight in layers}

    def _protect(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A graph allocates past the dispatcher, so its buffers would pass for the job's.

        It is run only after an eager pass that has changed nothing of the job's.
        """

    def _run(self, operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        matrices = _matrices(operator, args, kwargs) if operator.computes else []
        layer = self._note_input(matrices)
        output = call_operator(operator.function, args, kwargs)
        if layer is not None and (results := floats_in(output)):
            self._note(LayerTensor(layer, "output"), results[0])
        return output

    def _note_input(self, matrices: list[torch.Tensor]) -> str | None:
        """Returns the layer, if one of these is its weight."""
        if len(matrices) < 2:
            return None
        for weight in matrices:
            if weight.numel() not in self._weight_sizes:
                continue
            layer = self._layers.get(self._inspector.values(weight).fingerprint)
            others = [matrix for matrix in matrices if matrix is not weight]
            if layer is not None and others:
                # What `addmm` adds to the product comes first.
                self._note(LayerTensor(layer, "input"), others[-1])
                return layer
        return None

    def _note(self, name: LayerTensor, tensor: torch.Tensor) -> None:
        values = self._inspector.values(tensor)
        if values.is_read:
            self.sightings.append(Sighting(name, self._inspector.storage_id(tensor), values))


def _matrices(operator: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Biases and the weights of norms are left out: compilers fuse them, and many are alike."""
    return [tensor for tensor in read_by(operator, args, kwargs) if tensor.dim() > 1]
