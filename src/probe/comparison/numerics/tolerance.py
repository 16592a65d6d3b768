"""Sets each pair's limits: as wide as rounding, and the errors of what the tensor was computed from, explain."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from probe.comparison.numerics.distance import Distance
from probe.comparison.numerics.limits import (
    EXACT,
    MAX_CHANCE_FLIPS,
    MAX_UPDATE_LENGTHS,
    MIN_GAIN,
    REROUTING_ERROR,
    RESOLUTION,
    SCALE_GAIN,
    SHARED_ERROR_CONCENTRATION,
    UNLIMITED,
    UPDATE_SQRT_GAIN,
    Limits,
    amplified,
    backward_limit,
    forward_limit,
    scale_noise,
)
from probe.comparison.pairing.pairs import StepPairing
from probe.comparison.tensor import (
    ACTIVATION_ROLES,
    BACKWARD_ROLES,
    FORWARD_ROLES,
    ROUNDING_ERROR,
    WEIGHT_ROLES,
    TensorPair,
    sketch_distance,
)

# What a module returns, in forward and in backward. Its own code computes these, and its caller's code uses them.
_RETURNED_ROLES = ("output", "grad_input")
_OLD_AND_NEW_WEIGHT_ROLES = (*WEIGHT_ROLES, "updated", "updated buffer")


@dataclass
class ErrorHistory:
    """The errors that one step hands on to the next."""

    last_step: int | None = None
    # Whether every accepted pair so far has been bit-identical.
    is_identical: bool = True
    # The element-wise distances, by the name of the parameter or buffer.
    weights: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)


@dataclass
class _ModuleState:
    """The largest errors and values that the code of one module has been given in this step."""

    is_attention: bool = False
    weight_error: float = 0.0
    weight_scale_error: float = 0.0
    scale_error: float = 0.0
    # The largest root mean square among its children's outputs, and among its gradients.
    output_rms: float = 0.0
    gradient_rms: float = 0.0


class Tolerance:
    """The limits of one step. For each pair, causes first, ask for its `limits`, and `accept` it if it passes.

    An accepted pair's error widens the limits of the pairs after it.
    """

    def __init__(self, pairing: StepPairing, history: ErrorHistory, step: int, *, is_first_step: bool) -> None:
        self._pairing = pairing
        self._history = history
        self._is_first_step = is_first_step
        # An update that is not seen may have amplified any difference.
        if history.last_step != step - 1 or (pairing.has_dump and not history.is_identical):
            history.weights.clear()
        history.last_step = step

        self._rounding = max(RESOLUTION, pairing.run.rounding_error, pairing.reference.rounding_error)
        # The largest errors so far. The drift is that of weights which are further apart than their rounding.
        self.forward_error = 0.0
        self._backward_error = 0.0
        self._scale_error = 0.0
        self._weight_drift = 0.0
        # Rounding has changed a choice, such as a token's expert. Lists of tokens no longer line up then.
        self.has_rerouted = False
        self._has_begun_backward = False
        self._last_activation_rms = 1.0
        self._loss = 1.0
        self._modules: dict[str | None, _ModuleState] = {}
        # By name and rank.
        self._accepted_weights: dict[tuple[str, int], tuple[TensorPair, Distance]] = {}
        # By the two hashes. A tensor that has passed as one module's output also passes as the next one's input.
        self._accepted_limits: dict[tuple[int | None, int | None], Limits] = {}

    def limits(self, pair: TensorPair, distance: Distance) -> Limits:
        """The limits of a pair, given all that has been accepted so far."""
        elementwise, scale, inherited = self._limits_by_role(pair, distance)
        if pair.run.is_float and (pair.run.has_imported_stats or pair.reference.has_imported_stats):
            # The statistics have rounding errors of their own.
            stats_error = 2 * max(_rounding_error(pair), RESOLUTION * math.sqrt(pair.run.numel))
            elementwise += stats_error
            scale += stats_error
        # Where one element is most of the norm, whatever it may do to the distance it may do to the norm.
        largest_share = min(1.0, distance.concentration) ** 2
        if largest_share:
            scale = max(scale, elementwise * largest_share)
        return Limits(elementwise, scale, inherited)

    def accept(self, pair: TensorPair, distance: Distance, limits: Limits) -> None:
        """Take note of the error of a pair that has kept its limits."""
        role = pair.key.role
        self._history.is_identical &= distance.is_identical
        if pair.run.hash is not None and pair.reference.hash is not None:
            self._accepted_limits[pair.run.hash, pair.reference.hash] = limits
        if role in _OLD_AND_NEW_WEIGHT_ROLES:
            self._accept_weight(pair, distance)
        elif role in ("grad", "local_grad"):
            self._accept_gradient(pair, distance)
        elif role in ACTIVATION_ROLES and not pair.run.is_float:
            if distance.elementwise > RESOLUTION and not self._pairing.is_data(pair):
                self.has_rerouted = True
        elif role in ACTIVATION_ROLES and not self._is_rerouted_token_list(pair):
            self._accept_activation(pair, distance)

    def operator_limits(self, pair: TensorPair, distance: Distance, inherited: float | None) -> Limits:
        """The limits of an operator's tensor. Without `inherited`, they follow the largest error of the step."""
        if pair.run.phase == "backward":
            inherited = inherited or self._error_in_backward()
            elementwise = backward_limit(inherited)
        else:
            inherited = inherited or self._error_in_forward()
            elementwise = forward_limit(inherited)
        return Limits(elementwise, self._scale_limit(distance, inherited, 0.0), inherited)

    def may_be_rerouted(self, pair: TensorPair) -> bool:
        """Whether an earlier error could have changed which tokens the pair holds."""
        return bool(self.forward_error) and pair.key.role in ACTIVATION_ROLES and not self._pairing.is_data(pair)

    def is_only_rounding(self, distance: Distance) -> bool:
        """Whether it would also pass if all before it were as close as rounding leaves things."""
        return distance.elementwise <= forward_limit(self._rounding)

    def _limits_by_role(self, pair: TensorPair, distance: Distance) -> Limits:
        role = pair.key.role
        if role in WEIGHT_ROLES:
            return self._weight_limits(pair)
        if self._pairing.is_data(pair):
            limit = 2 * _rounding_error(pair)
            return Limits(limit, limit)
        accepted = self._accepted_limits.get((pair.run.hash, pair.reference.hash))
        if accepted is not None:
            return accepted
        if self._is_rerouted_token_list(pair):
            return UNLIMITED
        if role in FORWARD_ROLES:
            return self._forward_limits(pair, distance)
        if role in BACKWARD_ROLES:
            return self._backward_limits(pair, distance)
        if role == "updated":
            return self._update_limits(pair, distance)
        if role in ("state", "updated buffer"):
            return self._running_average_limits(pair)
        return self._gradient_limits(pair, distance)

    def _weight_limits(self, pair: TensorPair) -> Limits:
        if pair.key.name not in self._history.weights and not self._is_first_step:
            return UNLIMITED
        inherited = self._history.weights.get(pair.key.name, 0.0)
        limit = 2 * _rounding_error(pair) + MIN_GAIN * inherited
        return Limits(limit, limit, inherited)

    def _forward_limits(self, pair: TensorPair, distance: Distance) -> Limits:
        if not pair.run.is_float:
            # Rounding may change an index, as of the largest element.
            return UNLIMITED if self.forward_error else EXACT
        producer = self._producer(pair)
        module = self._module_state(pair, producer)
        inherited = max(self._error_in_forward(), module.weight_error)
        error = inherited * _softmax_gain(module)
        if self.has_rerouted:
            error = max(error, REROUTING_ERROR)

        if pair.run.numel == 1:
            # A mean over values of both signs may be much smaller than they and their errors are.
            cancellation_limit = MIN_GAIN * inherited * self._last_activation_rms / (distance.norm or 1.0)
            limit = max(forward_limit(error), cancellation_limit)
            return Limits(limit, limit, inherited)

        input_scale_error = module.scale_error if producer else self._scale_error
        min_concentration = SHARED_ERROR_CONCENTRATION if module.is_attention else 0.0
        scale = self._scale_limit(distance, error, input_scale_error + module.weight_scale_error, min_concentration)
        if self._weight_drift:
            scale += module.weight_error
        return Limits(forward_limit(error), scale, inherited)

    def _backward_limits(self, pair: TensorPair, distance: Distance) -> Limits:
        module = self._module_state(pair, self._producer(pair))
        inherited = self._error_in_backward()
        error = inherited * _softmax_gain(module) * self._loss_gradient_gain()
        elementwise = backward_limit(error)
        scale = self._scale_limit(distance, error, self._scale_error)
        num_flips = abs(pair.run.num_zero - pair.reference.num_zero)
        if 0 < num_flips <= MAX_CHANCE_FLIPS:
            # Two more, since opposite flips don't show in the count.
            elementwise += distance.concentration * math.sqrt(num_flips + 2)
        if module.is_attention:
            # What reaches queries and keys is a difference of nearly equal terms.
            noise = MIN_GAIN * inherited * module.gradient_rms / (pair.rms or 1.0)
            elementwise = max(elementwise, noise)
            scale = max(scale, noise)
        return Limits(elementwise, scale, inherited)

    def _gradient_limits(self, pair: TensorPair, distance: Distance) -> Limits:
        inherited = self._error_in_backward()
        error = inherited * self._loss_gradient_gain()
        if not self._has_begun_backward:
            error *= MIN_GAIN
        # The gradient of a bias before a normalisation is nothing but rounding, so its neighbours' size counts too.
        times_smaller = 1.0
        if pair.key.role != "total_norm":
            usual_rms = max(self._median_gradient_rms, self._gradient_rms_by_module.get(pair.reference.module, 0.0))
            times_smaller = usual_rms / (pair.rms or 1.0)
        noise = forward_limit(error) * times_smaller
        if noise >= 1:
            return UNLIMITED
        scale = self._scale_limit(
            distance, error * max(1.0, times_smaller), self._scale_error, SHARED_ERROR_CONCENTRATION
        )
        return Limits(max(backward_limit(error), noise), scale, inherited)

    def _running_average_limits(self, pair: TensorPair) -> Limits:
        """Optimizer state and running statistics remember steps that may not have been compared."""
        name = pair.key.name
        if name not in self._history.weights and not self._is_first_step:
            return UNLIMITED
        if pair.key.role == "state":
            earlier_error = self._history.gradients.get(name, 0.0)
        else:
            earlier_error = self._history.weights.get(name, 0.0)
        inherited = max(earlier_error, self._error_in_backward(), self._weight_drift)
        return Limits(2 * backward_limit(inherited), math.inf, inherited)

    def _update_limits(self, pair: TensorPair, distance: Distance) -> Limits:
        """Adam makes a full step of a gradient that is only noise, so the step itself can't be held to much."""
        before = self._accepted_weights.get((pair.key.name, pair.ranks[0]))
        gradient_error = self._history.gradients.get(pair.key.name)
        if before is None or gradient_error is None or not distance.norm:
            return UNLIMITED
        old, old_distance = before
        inherited = old_distance.elementwise * old_distance.norm / distance.norm
        run_length = sketch_distance(old.run, pair.run)
        reference_length = sketch_distance(old.reference, pair.reference)
        update_length = max(run_length, reference_length) / distance.norm
        if gradient_error and len(pair.run.shape) < 2:
            num_lengths = MAX_UPDATE_LENGTHS
        else:
            error = max(gradient_error, RESOLUTION, self._weight_drift)
            num_lengths = min(amplified(error, UPDATE_SQRT_GAIN), MAX_UPDATE_LENGTHS)
        return Limits(inherited + num_lengths * update_length + 4 * _rounding_error(pair), math.inf, inherited)

    def _scale_limit(
        self, distance: Distance, error: float, scale_error: float, min_concentration: float = 0.0
    ) -> float:
        noise = scale_noise(distance, error, self._rounding, min_concentration)
        return noise + SCALE_GAIN * scale_error + MIN_GAIN * self._weight_drift

    def _accept_weight(self, pair: TensorPair, distance: Distance) -> None:
        name = pair.key.name
        error = distance.elementwise
        if distance.residual is None:
            # Without sketches, the distance is only a lower bound.
            error = max(error, self._history.weights.get(name, 0.0))
        self._history.weights[name] = error
        self._accepted_weights[name, pair.ranks[0]] = (pair, distance)
        if not pair.run.is_float:
            return

        # A bias that started at zero may differ entirely, and still be too small to matter.
        importance = min(1.0, pair.rms / self._median_weight_rms)
        weighted_error = error * importance
        module = self._module_state(pair, pair.run.module)
        if len(pair.run.shape) == 1:
            module.weight_error = max(module.weight_error, weighted_error)
        else:
            module.weight_error = max(module.weight_error, error)
        module.weight_scale_error = max(module.weight_scale_error, distance.scale * importance)
        self.forward_error = max(self.forward_error, weighted_error)
        if error > 2 * _rounding_error(pair):
            self._weight_drift = max(self._weight_drift, weighted_error)

    def _accept_gradient(self, pair: TensorPair, distance: Distance) -> None:
        error = max(self._history.gradients.get(pair.key.name, 0.0), distance.elementwise)
        if distance.residual is None:
            # Without sketches, the distance is only a lower bound.
            error = max(error, self._error_in_backward())
        self._history.gradients[pair.key.name] = error

    def _accept_activation(self, pair: TensorPair, distance: Distance) -> None:
        role = pair.key.role
        is_backward = role in BACKWARD_ROLES
        if not is_backward and pair.run.numel == 1:
            if role == "loss":
                self._loss = distance.norm
            return

        error = distance.elementwise
        scale_error = distance.scale
        if distance.residual is None:
            # Without sketches, its rounding errors don't show.
            earlier_error = self._backward_error if is_backward else self.forward_error
            error = max(error, math.hypot(earlier_error, self._rounding / 2))
        if role in _RETURNED_ROLES:
            consumer = self._module_state(pair, self._pairing.caller_of(pair))
        else:
            consumer = self._module_state(pair, pair.run.name)

        rms = pair.rms
        if is_backward:
            producer = self._module_state(pair, self._producer(pair))
            if producer.is_attention and producer.gradient_rms > rms:
                # The small gradients of queries and keys are noisy, and add little to what follows.
                importance = rms / producer.gradient_rms
                error *= importance
                scale_error *= importance
            self._backward_error = max(self._backward_error, error)
            self._has_begun_backward = True
            consumer.gradient_rms = max(consumer.gradient_rms, rms)
        else:
            self.forward_error = max(self.forward_error, error)
            self._last_activation_rms = rms
            if role in _RETURNED_ROLES:
                consumer.output_rms = max(consumer.output_rms, rms)
        self._scale_error = max(self._scale_error, scale_error)
        consumer.scale_error = max(consumer.scale_error, scale_error)

    def _error_in_forward(self) -> float:
        """The error that the input of a forward computation may have by now."""
        return max(self._rounding, self.forward_error)

    def _error_in_backward(self) -> float:
        """The error that the input of a backward computation may have by now."""
        return max(self._rounding, self.forward_error, self._backward_error)

    def _is_rerouted_token_list(self, pair: TensorPair) -> bool:
        """Whether it may be one expert's tokens, after rounding has sent some token to another expert."""
        return self.has_rerouted and pair.key.role in ACTIVATION_ROLES and len(pair.run.records[0].shape) in (1, 2)

    def _producer(self, pair: TensorPair) -> str | None:
        """The module whose code has computed the tensor."""
        if pair.key.role in _RETURNED_ROLES:
            return pair.run.name
        return self._pairing.caller_of(pair)

    def _module_state(self, pair: TensorPair, name: str | None) -> _ModuleState:
        if name not in self._modules:
            path = name or ""
            class_name = self._pairing.run.readers[pair.run.rank].module_class(path)
            attribute = path.rpartition(".")[2]
            words = f"{class_name} {attribute}".lower()
            self._modules[name] = _ModuleState(is_attention="attention" in words or "attn" in words)
        return self._modules[name]

    def _loss_gradient_gain(self) -> float:
        """The first gradient is a softmax of the outputs, or their small difference from the targets."""
        if self._has_begun_backward:
            return 1.0
        return max(1.0, self._last_activation_rms) * max(1.0, (self._loss or 1.0) ** -0.5)

    @cached_property
    def _median_weight_rms(self) -> float:
        parameters = self._pairing.reference.first_rank.parameters.values()
        sizes = [parameter.rms for parameter in parameters if len(parameter.shape) > 1 and parameter.magnitude]
        return statistics.median(sizes or [1.0])

    @cached_property
    def _gradient_rms_by_module(self) -> dict[str | None, float]:
        """That of each module's largest parameter gradient in the reference."""
        sizes: dict[str | None, float] = defaultdict(float)
        reference = self._pairing.reference
        for rank_tensors in reference.one_rank_per_stage:
            for key, tensor in rank_tensors.tensors.items():
                if key.role == "grad" or (key.role == "local_grad" and reference.is_dump):
                    rms = tensor.rms * self._pairing.unscale_factor(reference, key, tensor.rank)
                    sizes[tensor.module] = max(sizes[tensor.module], rms)
        return sizes

    @cached_property
    def _median_gradient_rms(self) -> float:
        return statistics.median(list(self._gradient_rms_by_module.values()) or [0.0])


def _softmax_gain(module: _ModuleState) -> float:
    """A softmax turns absolute errors into relative ones, and its logits are products of queries and keys."""
    if module.is_attention:
        return max(1.0, module.output_rms) ** 2
    return 1.0


def _rounding_error(pair: TensorPair) -> float:
    return max(RESOLUTION, ROUNDING_ERROR.get(pair.run.dtype, 0.0), ROUNDING_ERROR.get(pair.reference.dtype, 0.0))
