"""How far apart a pair may be: as far as rounding, and the distance of what it was computed from, explain.

Two limits hold for each. One is on the element-wise distance, which a layer may amplify many times. The other is on the
ratio of the norms, and is much tighter, since rounding errors have no common sign.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .distance import Distance
from .keys import ACTIVATION_ROLES, BACKWARD_ROLES, FORWARD_ROLES
from .pairing import Pair, Pairing
from .side import Side
from .tensor import ROUNDING, Tensor

# Sketches are stored to 21 bits.
RESOLUTION = 2.0**-21
# What one layer may do to a small error. Near 1, errors have less room to grow, and the root of the error is the limit.
MAX_GAIN = 200.0
MIN_GAIN = 3.0
# In backward the root alone holds: an error of e flips a share e of a ReLU's gates, each of which counts in full.
FORWARD_ROOTS, BACKWARD_ROOTS, UPDATE_ROOTS = 1.5, 2.0, 10.0
# A product of two tensors adds their errors of scale.
SCALE_GAIN = 2.0
# Independent errors of relative size e move a norm by about e times its concentration.
SCALE_SPREAD = 2.0
# Two updates in opposite directions are two moves apart, and sketches may make more of it.
MAX_MOVES = 4.0
# What a token that has gone to another expert may do to the layers after it.
REROUTED = 0.1
# From here on, unrelated values would pass.
TOO_FAR = 0.3


class Limits(NamedTuple):
    apart: float
    scale: float
    # The distance of what went into it.
    inherited: float = 0.0

    def excess(self, distance: Distance) -> float:
        return max(distance.apart / self.apart, distance.scale / self.scale)


UNLIMITED = Limits(math.inf, math.inf)
EXACT = Limits(2 * RESOLUTION, 2 * RESOLUTION)


@dataclass
class History:
    """What one step hands on to the next, by parameter or buffer."""

    step: int | None = None
    weights: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class Tolerance:
    """Of one step. Ask for a pair's `limits`, and `accept` it if it keeps them."""

    def __init__(self, pairing: Pairing, history: History, step: int, *, is_start: bool) -> None:
        self._pairing, self._history, self._is_start = pairing, history, is_start
        if history.step != step - 1:
            history.weights.clear()
        history.step = step
        self.rounding = max(RESOLUTION, _coarsest(pairing.run), _coarsest(pairing.reference))
        # The largest distances so far, and the part of them that has come from drifted weights.
        self.forward = self._backward = self._drift = self._scale = 0.0
        self._own: dict[str | None, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        # By the name of a module: the largest error of scale within it, and the sizes of what is passed around there.
        self._scales: dict[str | None, float] = defaultdict(float)
        self._sizes: dict[tuple[str | None, bool], list[float]] = defaultdict(list)
        self._weights: dict[tuple[str, int], tuple[Pair, Distance]] = {}
        self._accepted: dict[tuple[int | None, int | None], Limits] = {}
        # Rounding has changed a choice, such as a token's expert. Lists of tokens no longer line up then.
        self.has_rerouted = False
        self._last_size, self._loss, self._has_begun_backward = 1.0, 1.0, False

    def limits(self, pair: Pair, distance: Distance) -> Limits:
        role = pair.key.role
        if role in ("parameter", "buffer"):
            return self._of_weight(pair)
        if known := self._accepted.get((pair.run.hash, pair.reference.hash)):
            return known
        if self._is_out_of_line(pair):
            return UNLIMITED
        if role in FORWARD_ROLES:
            return self._of_forward(pair, distance)
        if role in BACKWARD_ROLES:
            return self._of_backward(pair, distance)
        if role == "updated":
            return self._of_update(pair, distance)
        if role == "state":
            inherited = max(self._history.gradients[pair.key.name], self._level(backward=True))
            return Limits(_amplified(inherited, 2 * BACKWARD_ROOTS), math.inf, inherited)
        return self._of_gradient(pair, distance)

    def accept(self, pair: Pair, distance: Distance, limits: Limits) -> None:
        role, name, tensor = pair.key.role, pair.key.name, pair.run
        if tensor.hash is not None and pair.reference.hash is not None:
            self._accepted[tensor.hash, pair.reference.hash] = limits
        if role in ("parameter", "buffer", "updated", "updated buffer"):
            self._accept_weight(pair, distance)
        elif role in ("grad", "local_grad"):
            apart = distance.apart if distance.residual is not None else self._level(backward=True)
            self._history.gradients[name] = max(self._history.gradients[name], apart)
        elif role in ACTIVATION_ROLES and not tensor.is_float:
            self.has_rerouted |= distance.apart > 0
        elif role in ACTIVATION_ROLES and not self._is_out_of_line(pair):
            self._accept_activation(pair, distance)

    def of_operator(self, pair: Pair, distance: Distance) -> Limits:
        """Once all else in the step has been judged."""
        is_backward = pair.run.phase == "backward"
        inherited = self._level(backward=is_backward)
        limit = _amplified(inherited, BACKWARD_ROOTS) if is_backward else _amplified(inherited, FORWARD_ROOTS, MAX_GAIN)
        return Limits(limit, self._scale_limit(distance, inherited, 0.0, self._drift), inherited)

    def is_rounding(self, distance: Distance) -> bool:
        """Whether it would also pass if all before it were as close as rounding leaves things."""
        return distance.apart <= _amplified(self.rounding, BACKWARD_ROOTS, MAX_GAIN)

    def _is_out_of_line(self, pair: Pair) -> bool:
        is_list = pair.key.role in ACTIVATION_ROLES and 0 < len(pair.run.records[0].shape) < 3
        return self.has_rerouted and is_list and not self._pairing.is_data(pair)

    def _level(self, *, backward: bool) -> float:
        return max(self.rounding, self.forward, self._backward if backward else 0.0)

    def _of_weight(self, pair: Pair) -> Limits:
        inherited = self._history.weights.get(pair.key.name)
        if inherited is None and not self._is_start:
            return UNLIMITED
        limit = 2 * _rounding_of(pair) + MIN_GAIN * (inherited or 0.0)
        return Limits(limit, limit, inherited or 0.0)

    def _accept_weight(self, pair: Pair, distance: Distance) -> None:
        """A bias that started at zero may differ entirely, and still be too small to matter."""
        name, tensor = pair.key.name, pair.run
        apart = distance.apart
        if distance.residual is None and not self._is_start:
            apart = max(apart, self._history.weights.get(name, 0.0))
        self._history.weights[name] = apart
        self._weights[name, pair.ranks[0]] = (pair, distance)
        if tensor.is_float:
            weight = min(1.0, pair.reference.rms / self._typical_weight)
            own = self._own[tensor.module]
            self._own[tensor.module] = (
                max(own[0], apart * weight ** (len(tensor.shape) == 1)),
                max(own[1], distance.scale * weight),
            )
            self.forward = max(self.forward, apart * weight)
            if apart > 2 * _rounding_of(pair) or pair.key.role == "updated":
                self._drift = max(self._drift, apart * weight)

    def _of_forward(self, pair: Pair, distance: Distance) -> Limits:
        tensor, scope = pair.run, self._scope(pair)
        if self._pairing.is_data(pair):
            limit = 2 * _rounding_of(pair)
            return Limits(limit, limit)
        if not tensor.is_float:  # rounding may change which element is the largest
            return UNLIMITED if self.forward else EXACT
        own_apart, own_scale = self._own[scope]
        inherited = max(self._level(backward=False), own_apart)
        amplified = inherited * self._sharpness(pair, scope)
        if self.has_rerouted:
            amplified = max(amplified, REROUTED)
        limit = _amplified(amplified, FORWARD_ROOTS, MAX_GAIN)
        scale = self._scales[scope] if scope else self._scale
        if tensor.numel == 1:  # a mean over values of both signs
            limit = max(limit, MIN_GAIN * inherited * self._last_size / (distance.size or 1.0))
            return Limits(limit, limit, inherited)
        if self._is_attention(pair, scope):  # all queries may share one key, and with it one error
            distance = distance._replace(concentration=max(distance.concentration, 0.5))
        drift = max(self._drift, own_apart) if self._drift else 0.0
        return Limits(limit, self._scale_limit(distance, amplified, scale + own_scale, drift), inherited)

    def _of_backward(self, pair: Pair, distance: Distance) -> Limits:
        inherited, scope = self._level(backward=True), self._scope(pair)
        amplified = inherited * self._sharpness(pair, scope) * self._seed_gain()
        limit = _amplified(amplified, BACKWARD_ROOTS)
        flips = abs(pair.run.num_zero - pair.reference.num_zero)
        if 0 < flips <= 4:
            limit += distance.concentration * math.sqrt(flips + 2)
        scale_limit = self._scale_limit(distance, amplified, self._scale, self._drift)
        if self._is_attention(pair, scope):  # what reaches queries and keys is a difference of nearly equal terms
            noise = MIN_GAIN * inherited * max(self._sizes[scope, True], default=0.0) / (_rms(pair) or 1.0)
            limit, scale_limit = max(limit, noise), max(scale_limit, noise)
        return Limits(limit, scale_limit, inherited)

    def _of_gradient(self, pair: Pair, distance: Distance) -> Limits:
        """That of a bias before a normalisation is nothing but rounding, so its neighbours' size counts too."""
        inherited = self._level(backward=True)
        amplified = inherited * self._seed_gain()
        if self._pairing.splits_batch or not self._has_begun_backward:  # all of backward has gone unseen
            amplified *= MIN_GAIN
        usual = max(self._typical_gradient, self._gradient_sizes[pair.reference.module]) / (_rms(pair) or 1.0)
        usual = usual if pair.key.role != "total_norm" and pair.key.role != "updated buffer" else 1.0
        noise = _amplified(amplified, FORWARD_ROOTS, MAX_GAIN) * usual
        if noise >= 1 or (pair.key.role == "updated buffer" and not self._is_start and not self._history.weights):
            return Limits(math.inf, math.inf, inherited)
        scale_limit = self._scale_limit(distance, amplified * max(1.0, usual), self._scale, self._drift)
        return Limits(max(_amplified(amplified, BACKWARD_ROOTS), noise), scale_limit, inherited)

    def _of_update(self, pair: Pair, distance: Distance) -> Limits:
        """Adam makes a full step of a gradient that is only noise, so the step itself can't be held to much."""
        before = self._weights.get((pair.key.name, pair.ranks[0]))
        gradient = self._history.gradients.get(pair.key.name)
        if before is None or gradient is None or not distance.size:
            return UNLIMITED
        inherited = before[1].apart * before[1].size / distance.size
        moves = [_moved(before[0].run, pair.run), _moved(before[0].reference, pair.reference)]
        if None in moves:
            return UNLIMITED
        share = _amplified(max(gradient, RESOLUTION), UPDATE_ROOTS)
        share = MAX_MOVES if gradient and len(pair.run.shape) < 2 else min(share, MAX_MOVES)
        move = max(each or 0.0 for each in moves) / distance.size
        limit = inherited + share * move + 4 * _rounding_of(pair)
        return Limits(limit, math.inf, inherited)

    def _scale_limit(self, distance: Distance, inherited: float, inherited_scale: float, drift: float) -> float:
        noise = max(inherited, distance.residual or 0.0)
        floor = max(self.rounding / 2, MAX_GAIN / 2 * RESOLUTION)
        spread = SCALE_SPREAD * noise * min(1.0, distance.concentration)
        return floor + spread + noise**2 + SCALE_GAIN * inherited_scale + MIN_GAIN * drift

    def _accept_activation(self, pair: Pair, distance: Distance) -> None:
        is_backward, scope, size = pair.key.role in BACKWARD_ROLES, self._scope(pair), _rms(pair)
        apart, scale = distance.apart, distance.scale
        if distance.residual is None and not distance.is_identical:
            apart = max(apart, math.hypot(self._backward if is_backward else self.forward, self.rounding / 2))
        if is_backward:
            if self._is_attention(pair, scope):
                weight = min(1.0, size / (max(self._sizes[scope, True], default=size) or 1.0))
                apart, scale = apart * weight, scale * weight
            self._backward, self._has_begun_backward = max(self._backward, apart), True
        elif pair.run.numel == 1:
            self._loss = distance.size if pair.key.role == "loss" else self._loss
            return
        else:
            self.forward, self._last_size = max(self.forward, apart), size
        self._scale = max(self._scale, scale)
        # What a module gives out is seen by its caller, and what it takes in by the module itself.
        is_leaving = pair.key.role in ("output", "grad_input")
        reached = self._pairing.caller_of(pair) if is_leaving else pair.run.name
        self._scales[reached] = max(self._scales[reached], scale)
        if is_backward or is_leaving:
            self._sizes[reached, is_backward].append(size)

    def _scope(self, pair: Pair) -> str | None:
        """The module whose code has computed it."""
        return pair.run.name if pair.key.role in ("output", "grad_input") else self._pairing.caller_of(pair)

    def _is_attention(self, pair: Pair, scope: str | None) -> bool:
        kind = self._pairing.run.recorded[pair.run.rank].modules.get(scope or "", {}).get("type") or ""
        return "attention" in kind.rpartition(".")[2].lower() or "attn" in (scope or "").rpartition(".")[2]

    def _sharpness(self, pair: Pair, scope: str | None) -> float:
        """A softmax turns absolute errors into relative ones, and its logits are products of queries and keys."""
        if not self._is_attention(pair, scope):
            return 1.0
        return max(1.0, max(self._sizes[scope, False], default=1.0)) ** 2

    def _seed_gain(self) -> float:
        """The loss's gradient is a softmax of the outputs, or their small difference from the targets."""
        if self._has_begun_backward:
            return 1.0
        return max(1.0, self._last_size) * max(1.0, (self._loss or 1.0) ** -0.5)

    @cached_property
    def _typical_weight(self) -> float:
        weights = self._pairing.reference.first.having("parameter") or self._pairing.reference.first.having("initial")
        return statistics.median([each.rms for each in weights if len(each.shape) > 1 and each.size] or [1.0])

    @cached_property
    def _gradient_sizes(self) -> dict[str | None, float]:
        sizes: dict[str | None, float] = defaultdict(float)
        reference = self._pairing.reference
        for rank in {stage: rank for rank, stage in reference.stages.items()}.values():
            for key, tensor in reference.ranks[rank].tensors.items():
                if key.role == "grad":
                    size = tensor.rms * self._pairing.factor(reference, key, rank)
                    sizes[tensor.module] = max(sizes[tensor.module], size)
        return sizes

    @cached_property
    def _typical_gradient(self) -> float:
        return statistics.median(list(self._gradient_sizes.values()) or [0.0])


def _amplified(error: float, num_roots: float, max_gain: float = math.inf) -> float:
    return max(MIN_GAIN * error, min(max_gain * error, num_roots * math.sqrt(error)))


def _rms(pair: Pair) -> float:
    return max(pair.run.rms, pair.reference.rms)


def _rounding_of(pair: Pair) -> float:
    return max(RESOLUTION, *(ROUNDING.get(each.dtype, 0.0) for each in (pair.run, pair.reference)))


def _moved(before: Tensor, after: Tensor) -> float | None:
    return math.dist(before.sketch, after.sketch) if before.sketch and after.sketch else None


def _coarsest(side: Side) -> float:
    """The rounding of the coarsest type that the step has computed in."""
    types: set[Any] = set()
    for rank in {stage: rank for rank, stage in side.stages.items()}.values():
        keyed = side.ranks[rank]
        types |= {tensor.dtype for tensor in keyed.step.tensors if tensor.role not in ("state", "buffer")}
        convolves = any("Conv" in row["type"].rpartition(".")[2] for row in keyed.step.rank.modules.values())
        for settings in keyed.step.rank.settings:
            types |= {settings.get("autocast"), settings.get("float32 matmul")}
            types |= {settings.get("float32 convolution")} if convolves else set()
    return max(ROUNDING.get(each, 0.0) for each in types) if types else 0.0
