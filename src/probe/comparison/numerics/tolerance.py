"""How far apart a pair may be: as far as rounding, and the distance of what it was computed from, explain."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from probe.comparison.numerics import limits as laws
from probe.comparison.numerics.distance import Distance
from probe.comparison.numerics.limits import (
    EXACT,
    MIN_GAIN,
    RESOLUTION,
    SHARED,
    UNLIMITED,
    Limits,
    in_backward,
    in_forward,
)
from probe.comparison.pairing.pairs import Pairing
from probe.comparison.pairing.rank_tensors import ACTIVATION_ROLES, BACKWARD_ROLES, FORWARD_ROLES, WEIGHT_ROLES
from probe.comparison.tensor import ROUNDING, Pair, sketch_distance

# The roles of what a module gives out, which its caller sees. What it takes in is seen by the module itself.
_LEAVING = ("output", "grad_input")


@dataclass
class History:
    """The distances that one step hands on to the next, by parameter or buffer."""

    step: int | None = None
    is_exact: bool = True
    weights: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)


@dataclass
class Scope:
    """What the code of one module has had to work with."""

    is_attention: bool = False
    weights_apart: float = 0.0
    weights_scale: float = 0.0
    scale: float = 0.0
    # The largest root mean square among its children's outputs, and among its gradients.
    output_size: float = 0.0
    gradient_size: float = 0.0


class Tolerance:
    """Of one step. Ask for a pair's `limits`, and `accept` it if it keeps them."""

    def __init__(self, pairing: Pairing, history: History, step: int, *, is_start: bool) -> None:
        self._pairing, self._history, self._is_start = pairing, history, is_start
        # An update that is not seen may have amplified any difference.
        if history.step != step - 1 or ((pairing.run.is_dump or pairing.reference.is_dump) and not history.is_exact):
            history.weights.clear()
        history.step = step
        self.rounding = max(RESOLUTION, pairing.run.rounding, pairing.reference.rounding)
        # The largest distances so far: in forward, in backward, of weights that have drifted, and of scale.
        self.forward = self._backward = self._drift = self._scale = 0.0
        # Rounding has changed a choice, such as a token's expert. Lists of tokens no longer line up then.
        self.has_rerouted = False
        self._scopes: dict[str | None, Scope] = {}
        self._weights: dict[tuple[str, int], tuple[Pair, Distance]] = {}
        self._accepted: dict[tuple[int | None, int | None], Limits] = {}
        self._last_size, self._loss, self._has_begun_backward = 1.0, 1.0, False

    def limits(self, pair: Pair, distance: Distance) -> Limits:
        """Where one element is most of the norm, whatever it may do to the distance it may do to the norm."""
        found = self._limits(pair, distance)
        if pair.run.is_float and (pair.run.is_summary or pair.reference.is_summary):
            blur = 2 * max(_rounding_of(pair), RESOLUTION * math.sqrt(pair.run.numel))
            found = found._replace(apart=found.apart + blur, scale=found.scale + blur)
        share = min(1.0, distance.concentration) ** 2
        return found._replace(scale=max(found.scale, found.apart * share)) if share else found

    def _limits(self, pair: Pair, distance: Distance) -> Limits:
        role = pair.key.role
        if role in WEIGHT_ROLES:
            return self._of_weight(pair)
        if self._pairing.is_data(pair):
            return Limits(2 * _rounding_of(pair), 2 * _rounding_of(pair))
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
        if role in ("state", "updated buffer"):
            return self._of_running_average(pair)
        return self._of_gradient(pair, distance)

    def accept(self, pair: Pair, distance: Distance, limits: Limits) -> None:
        role, gradients = pair.key.role, self._history.gradients
        self._history.is_exact &= distance.is_identical
        if pair.run.hash is not None and pair.reference.hash is not None:
            self._accepted[pair.run.hash, pair.reference.hash] = limits
        if role in (*WEIGHT_ROLES, "updated", "updated buffer"):
            self._accept_weight(pair, distance)
        elif role in ("grad", "local_grad"):
            unseen = self._level(backward=True) if distance.residual is None else 0.0
            gradients[pair.key.name] = max(gradients.get(pair.key.name, 0.0), distance.apart, unseen)
        elif role in ACTIVATION_ROLES and not pair.run.is_float:
            self.has_rerouted |= distance.apart > RESOLUTION and not self._pairing.is_data(pair)
        elif role in ACTIVATION_ROLES and not self._is_out_of_line(pair):
            self._accept_activation(pair, distance)

    def of_operator(self, pair: Pair, distance: Distance, inherited: float | None) -> Limits:
        """Without `inherited`, by all else in the step."""
        is_backward = pair.run.phase == "backward"
        inherited = inherited or self._level(backward=is_backward)
        limit = in_backward(inherited) if is_backward else in_forward(inherited)
        return Limits(limit, self._scale_limit(distance, inherited, 0.0), inherited)

    def may_be_rerouted(self, pair: Pair) -> bool:
        return bool(self.forward) and pair.key.role in ACTIVATION_ROLES and not self._pairing.is_data(pair)

    def is_rounding(self, distance: Distance) -> bool:
        """Whether it would also pass if all before it were as close as rounding leaves things."""
        return distance.apart <= in_forward(self.rounding)

    def _of_weight(self, pair: Pair) -> Limits:
        inherited = self._history.weights.get(pair.key.name)
        if inherited is None and not self._is_start:
            return UNLIMITED
        limit = 2 * _rounding_of(pair) + MIN_GAIN * (inherited or 0.0)
        return Limits(limit, limit, inherited or 0.0)

    def _of_forward(self, pair: Pair, distance: Distance) -> Limits:
        if not pair.run.is_float:  # rounding may change which element is the largest
            return UNLIMITED if self.forward else EXACT
        maker = self._maker(pair)
        scope = self._scope(pair, maker)
        inherited = max(self._level(backward=False), scope.weights_apart)
        error = max(inherited * _sharpness(scope), laws.REROUTED * self.has_rerouted)
        if pair.run.numel == 1:  # a mean over values of both signs
            limit = max(in_forward(error), MIN_GAIN * inherited * self._last_size / (distance.size or 1.0))
            return Limits(limit, limit, inherited)
        scale = (scope.scale if maker else self._scale) + scope.weights_scale
        scale_limit = self._scale_limit(distance, error, scale, SHARED * scope.is_attention)
        return Limits(in_forward(error), scale_limit + bool(self._drift) * scope.weights_apart, inherited)

    def _of_backward(self, pair: Pair, distance: Distance) -> Limits:
        inherited, scope = self._level(backward=True), self._scope(pair, self._maker(pair))
        error = inherited * _sharpness(scope) * self._seed_gain()
        limit, scale_limit = in_backward(error), self._scale_limit(distance, error, self._scale)
        if 0 < (num_flips := abs(pair.run.num_zero - pair.reference.num_zero)) <= laws.FEW_FLIPS:
            limit += distance.concentration * math.sqrt(num_flips + 2)  # opposite flips don't show in the count
        # What reaches queries and keys is a difference of nearly equal terms.
        noise = MIN_GAIN * inherited * scope.gradient_size / (pair.rms or 1.0) * scope.is_attention
        return Limits(max(limit, noise), max(scale_limit, noise), inherited)

    def _of_gradient(self, pair: Pair, distance: Distance) -> Limits:
        """That of a bias before a normalisation is nothing but rounding, so its neighbours' size counts too."""
        inherited = self._level(backward=True)
        error = inherited * self._seed_gain() * (1 if self._has_begun_backward else MIN_GAIN)
        usual = max(self._typical_gradient, self._gradient_sizes.get(pair.reference.module, 0.0))
        smallness = 1.0 if pair.key.role == "total_norm" else usual / (pair.rms or 1.0)
        if (noise := in_forward(error) * smallness) >= 1:
            return UNLIMITED
        scale_limit = self._scale_limit(distance, error * max(1.0, smallness), self._scale, SHARED)
        return Limits(max(in_backward(error), noise), scale_limit, inherited)

    def _of_running_average(self, pair: Pair) -> Limits:
        """It remembers steps that may not have been compared."""
        if not self._is_start and pair.key.name not in self._history.weights:
            return UNLIMITED
        earlier = (self._history.gradients if pair.key.role == "state" else self._history.weights).get(pair.key.name)
        inherited = max(earlier or 0.0, self._level(backward=True), self._drift)
        return Limits(2 * in_backward(inherited), math.inf, inherited)

    def _of_update(self, pair: Pair, distance: Distance) -> Limits:
        """Adam makes a full step of a gradient that is only noise, so the step itself can't be held to much."""
        before = self._weights.get((pair.key.name, pair.ranks[0]))
        gradient = self._history.gradients.get(pair.key.name)
        if before is None or gradient is None or not distance.size:
            return UNLIMITED
        old, old_distance = before
        inherited = old_distance.apart * old_distance.size / distance.size
        move = max(sketch_distance(old.run, pair.run), sketch_distance(old.reference, pair.reference)) / distance.size
        share = min(laws.amplified(max(gradient, RESOLUTION, self._drift), laws.UPDATE_ROOTS), laws.MAX_MOVES)
        share = laws.MAX_MOVES if gradient and len(pair.run.shape) < 2 else share
        return Limits(inherited + share * move + 4 * _rounding_of(pair), math.inf, inherited)

    def _scale_limit(self, distance: Distance, error: float, scale: float, concentration: float = 0.0) -> float:
        noise = laws.scale_noise(distance, error, self.rounding, concentration)
        return noise + laws.SCALE_GAIN * scale + MIN_GAIN * self._drift

    def _accept_weight(self, pair: Pair, distance: Distance) -> None:
        """A bias that started at zero may differ entirely, and still be too small to matter."""
        name, apart = pair.key.name, distance.apart
        if distance.residual is None:
            apart = max(apart, self._history.weights.get(name, 0.0))
        self._history.weights[name] = apart
        self._weights[name, pair.ranks[0]] = (pair, distance)
        if pair.run.is_float:
            weight, scope = min(1.0, pair.rms / self._typical_weight), self._scope(pair, pair.run.module)
            scope.weights_apart = max(scope.weights_apart, apart * weight if len(pair.run.shape) == 1 else apart)
            scope.weights_scale = max(scope.weights_scale, distance.scale * weight)
            self.forward = max(self.forward, apart * weight)
            if apart > 2 * _rounding_of(pair):
                self._drift = max(self._drift, apart * weight)

    def _accept_activation(self, pair: Pair, distance: Distance) -> None:
        is_backward, is_leaving = pair.key.role in BACKWARD_ROLES, pair.key.role in _LEAVING
        if not is_backward and pair.run.numel == 1:
            self._loss = distance.size if pair.key.role == "loss" else self._loss
            return
        apart, scale = distance.apart, distance.scale
        if distance.residual is None:  # its rounding errors don't show in its statistics
            apart = max(apart, math.hypot(self._backward if is_backward else self.forward, self.rounding / 2))
        reached = self._scope(pair, self._pairing.caller_of(pair) if is_leaving else pair.run.name)
        if is_backward:
            maker = self._scope(pair, self._maker(pair))
            weight = pair.rms / maker.gradient_size if maker.is_attention and maker.gradient_size > pair.rms else 1.0
            apart, scale = apart * weight, scale * weight
            self._backward, self._has_begun_backward = max(self._backward, apart), True
            reached.gradient_size = max(reached.gradient_size, pair.rms)
        else:
            self.forward, self._last_size = max(self.forward, apart), pair.rms
            reached.output_size = max(reached.output_size, pair.rms * is_leaving)
        self._scale, reached.scale = max(self._scale, scale), max(reached.scale, scale)

    def _level(self, *, backward: bool) -> float:
        return max(self.rounding, self.forward, self._backward if backward else 0.0)

    def _is_out_of_line(self, pair: Pair) -> bool:
        return self.has_rerouted and pair.key.role in ACTIVATION_ROLES and 0 < len(pair.run.records[0].shape) < 3

    def _maker(self, pair: Pair) -> str | None:
        """The module whose code has computed it."""
        return pair.run.name if pair.key.role in _LEAVING else self._pairing.caller_of(pair)

    def _scope(self, pair: Pair, name: str | None) -> Scope:
        if name not in self._scopes:
            kind = self._pairing.run.recorded[pair.run.rank].modules.get(name or "", {}).get("type") or ""
            ends = (text.rpartition(".")[2].lower() for text in (kind, name or ""))
            self._scopes[name] = Scope(any("attention" in end or "attn" in end for end in ends))
        return self._scopes[name]

    def _seed_gain(self) -> float:
        """The loss's gradient is a softmax of the outputs, or their small difference from the targets."""
        return 1.0 if self._has_begun_backward else max(1.0, self._last_size) * max(1.0, (self._loss or 1.0) ** -0.5)

    @cached_property
    def _typical_weight(self) -> float:
        weights = (each for key, each in self._pairing.reference.first.tensors.items() if key.role == "parameter")
        return statistics.median([each.rms for each in weights if len(each.shape) > 1 and each.size] or [1.0])

    @cached_property
    def _gradient_sizes(self) -> dict[str | None, float]:
        """By module."""
        sizes: dict[str | None, float] = defaultdict(float)
        reference = self._pairing.reference
        for keyed in reference.one_of_each_stage:
            for key, tensor in keyed.tensors.items():
                if key.role == "grad" or (key.role == "local_grad" and reference.is_dump):
                    size = tensor.rms * self._pairing.factor(reference, key, tensor.rank)
                    sizes[tensor.module] = max(sizes[tensor.module], size)
        return sizes

    @cached_property
    def _typical_gradient(self) -> float:
        return statistics.median(list(self._gradient_sizes.values()) or [0.0])


def _sharpness(scope: Scope) -> float:
    """A softmax turns absolute errors into relative ones, and its logits are products of queries and keys."""
    return max(1.0, scope.output_size) ** 2 if scope.is_attention else 1.0


def _rounding_of(pair: Pair) -> float:
    return max(RESOLUTION, ROUNDING.get(pair.run.dtype, 0.0), ROUNDING.get(pair.reference.dtype, 0.0))
