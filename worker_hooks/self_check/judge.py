"""Whether an operator's result is as repeatable and as accurate as its dtype and its own conditioning allow."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from probe.storage.tensors import float_limits

Array = NDArray[Any]
# A result may be this many roundings off as a whole, and this many at its worst element.
NUM_ROUNDINGS = 6.0
NUM_ROUNDINGS_AT_WORST = 24.0
# Before an error is believed, the conditioning is measured this many times, each in both directions.
NUM_NOISES = 4
MAX_GRADIENT_ERROR = 0.02
# Relative steps of a finite difference. The first allows for float32 inside, and the last for a kink nearby.
GRADIENT_STEPS = (1e-3, 1e-5, 1e-2, 1e-7)
NUM_GRADIENT_DIRECTIONS = 3
# What an infinite error is reported as.
_MAX_ERROR = 1e30


class CannotRunError(Exception):
    """The operator has no kernel for this, or would have a side effect."""


class Subject(Protocol):
    """One call of an operator that can be run again. Each framework has its own implementation."""

    inputs: list[Array]

    @property
    def inner_roundoff(self) -> float:
        """The roundoff of the lowest precision that it may use inside, apart from its tensors' dtypes."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The results when it is run as the job ran it."""

    def oracle(self, inputs: Sequence[Array]) -> list[Array]:
        """The reference results: in higher precision, or on the CPU."""

    def vjp(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array | None]:
        """The oracle's own gradient for each input, by the operator's backward."""


class Fault(NamedTuple):
    """A check that a call has failed, and by how much."""

    check: str
    # Relative to the result's size.
    error: float
    allowed: float
    # Which output, or for a gradient which input.
    tensor: int
    perturbation: str | None = None


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def roundoff(array: Array) -> float:
    """The unit roundoff of an array's dtype: the largest relative error of one rounding."""
    return float(float_limits(array.dtype).eps) / 2


class Judge:
    """The four checks of one call. Each returns None if the call passes, and may raise `CannotRunError`."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._rng = np.random.default_rng(0)

    def repeat(self, outputs: list[Array], *, is_random: bool) -> Fault | None:
        """Compare with a second run. Atomic additions may come in any order, so rounding differences pass."""
        subject = self._subject
        again = subject.run(subject.inputs)
        if all(map(_is_same, outputs, again)):
            return None
        return self._compare("repeat", subject.inputs, outputs, again, may_condition=not is_random)

    def accuracy(self, outputs: list[Array]) -> Fault | None:
        """Compare with the oracle."""
        inputs = self._subject.inputs
        return self._compare("oracle", inputs, outputs, self._subject.oracle(inputs))

    def stability(self) -> tuple[Fault, list[Array]] | None:
        """Compare with the oracle on slightly perturbed inputs. A fault comes with the inputs that show it."""
        for name, inputs in self._perturbations():
            fault = self._compare("perturbed", inputs, self._subject.run(inputs), self._subject.oracle(inputs))
            if fault:
                return fault._replace(perturbation=name), inputs
        return None

    def gradient(self) -> Fault | None:
        """Compare the operator's backward with finite differences of its forward, in float64."""
        subject = self._subject
        inputs = list(map(_as_float64, subject.inputs))
        outputs = subject.oracle(inputs)
        cotangents = [self._rng.standard_normal(output.shape) for output in outputs]
        for index, gradient in enumerate(subject.vjp(inputs, cotangents)):
            if gradient is None or not np.isfinite(gradient).all():
                continue
            # A gradient that is scaled or reversed on its way through an identity is meant to be.
            if any(_is_same(output, inputs[index]) for output in outputs):
                continue
            least_error = math.inf
            for step in GRADIENT_STEPS:
                least_error = min(least_error, self._gradient_error(inputs, index, gradient, cotangents, step))
                if least_error <= MAX_GRADIENT_ERROR:
                    break
            if least_error > MAX_GRADIENT_ERROR:
                return Fault("gradient", least_error, MAX_GRADIENT_ERROR, index)
        return None

    def _gradient_error(
        self, inputs: list[Array], index: int, gradient: Array, cotangents: list[Array], step: float
    ) -> float:
        """The relative error of one input's gradient, along a few random directions."""
        x = inputs[index]
        slopes = []
        for _ in range(NUM_GRADIENT_DIRECTIONS):
            # Relative to each element, so that none changes its sign.
            direction = self._rng.uniform(-1, 1, x.shape) * np.where(np.isfinite(x), x, 0)
            if x.size > 2:  # the extremes stay, so that no element leaves the operator's domain
                direction = np.where((x == x.max()) | (x == x.min()), 0, direction)
            above = self._subject.oracle([*inputs[:index], x + step * direction, *inputs[index + 1 :]])
            below = self._subject.oracle([*inputs[:index], x - step * direction, *inputs[index + 1 :]])
            change = 0.0
            for high, low, cotangent in zip(above, below, cotangents, strict=True):
                if is_float(high):
                    change += np.nansum((high - low) * cotangent)
            slopes.append((change / (2 * step), (gradient * direction).sum()))
        measured, claimed = np.array(slopes).T
        # Where the result stands still, as after rounding, a gradient is passed straight through on purpose.
        if not measured.any():
            return 0.0
        return _norm(measured - claimed) / _norm(measured)

    def _compare(
        self,
        check: str,
        inputs: list[Array],
        outputs: list[Array],
        references: list[Array],
        *,
        may_condition: bool = True,
    ) -> Fault | None:
        """The first output that is further from its reference than rounding and conditioning explain."""
        suspects: dict[int, _Difference] = {}
        for index, (actual, expected) in enumerate(zip(outputs, references, strict=False)):
            if actual.shape != expected.shape or not is_float(actual):
                # An index or a truth value may flip at a tie, when the precision changes.
                if check == "repeat" and not _is_same(actual, expected) and not self._is_tied(inputs, index):
                    return Fault(check, _share_different(actual, expected), 0.0, index)
            elif actual.size:
                difference = _Difference(actual, expected, self._roundoff(actual, inputs))
                if difference.excess() > 1:
                    suspects[index] = difference
        if suspects and may_condition:
            self._allow_for_conditioning(inputs, suspects)
        for index, difference in suspects.items():
            excess = difference.excess()
            if excess > 1:
                return Fault(check, difference.error, difference.error / excess, index)
        return None

    def _roundoff(self, output: Array, inputs: list[Array]) -> float:
        """The roundoff of the lowest precision involved, and what a long sum in float32 adds to it."""
        largest = max(self._subject.inner_roundoff, _largest_roundoff([output, *inputs]))
        num_terms = 1
        for array in inputs:
            num_terms = max(num_terms, *array.shape, array.size // output.size)
        return largest + min(largest, 2.0**-24) * math.sqrt(num_terms)

    def _allow_for_conditioning(self, inputs: list[Array], suspects: "dict[int, _Difference]") -> None:
        """Widen each tolerance by how far the exact result moves when the inputs are off by one rounding."""
        noise = max(difference.roundoff for difference in suspects.values())
        try:
            exact_runs = [self._subject.oracle(inputs) for _ in range(2)]
            for noisy in self._noisy_inputs(inputs, noise):
                moved_runs = [self._subject.oracle(noisy) for _ in range(2)]
                run_pairs = list(itertools.product(exact_runs, moved_runs))
                for index, difference in suspects.items():
                    difference.allow_for([(exact[index], moved[index]) for exact, moved in run_pairs])
                if all(difference.excess() <= 1 for difference in suspects.values()):
                    return
        except CannotRunError:
            return

    def _noisy_inputs(self, inputs: list[Array], noise: float) -> Iterator[list[Array]]:
        """The inputs with each float moved up or down by the share `noise`, at random."""
        for _ in range(NUM_NOISES):
            signs = [self._rng.integers(0, 2, array.shape, np.int8) * 2 - 1 for array in inputs]
            for shift in (noise, -noise):
                yield [_scaled(array, 1 + shift * sign) for array, sign in zip(inputs, signs, strict=True)]

    def _is_tied(self, inputs: list[Array], index: int) -> bool:
        """Whether noise of one rounding changes that result too."""
        try:
            exact = self._subject.oracle(inputs)[index]
            for noisy in self._noisy_inputs(inputs, _largest_roundoff(inputs)):
                if not _is_same(exact, self._subject.oracle(noisy)[index]):
                    return True
        except CannotRunError:
            return False
        return False

    def _perturbations(self) -> Iterator[tuple[str, list[Array]]]:
        def add_noise(x: Array) -> Array:
            return x.astype(np.float64) * (1 + 8 * roundoff(x) * self._rng.uniform(-1, 1, x.shape))

        changes = {"noise": add_noise, "a flipped low bit": _flip_low_bit, "swapped values": _swap_ends}
        for name, change in changes.items():
            yield name, [_perturbed(array, change) for array in self._subject.inputs]


class _Difference:
    """How far one output is from its reference, over the elements where the reference fits the output's dtype.

    Errors and tolerances are pairs: the norm over the tensor, and its worst element.
    """

    def __init__(self, actual: Array, expected: Array, unit_roundoff: float) -> None:
        limits = float_limits(actual.dtype)
        expected = expected.astype(np.float64)
        self.roundoff = unit_roundoff
        self._is_counted = abs(expected) < float(limits.max) * (1 - unit_roundoff)
        expected = np.where(self._is_counted, expected, 0)
        error = np.where(self._is_counted, actual.astype(np.float64) - expected, 0)
        self._errors = _norm_and_max(_nan_as_inf(error))

        # Below float16's smallest normal value the spacing is even, and other dtypes may be flushed to zero there.
        floor = float(limits.tiny)
        if actual.dtype == np.float16:
            floor *= unit_roundoff
        magnitudes = _norm_and_max(expected)
        self._rounding = unit_roundoff * magnitudes + floor * np.array([math.sqrt(actual.size), 1])
        self._conditioning = np.zeros(2)
        self.error = min(float((self._errors / magnitudes.clip(min=floor)).max()), _MAX_ERROR)

    def allow_for(self, pairs: list[tuple[Array, Array]]) -> None:
        """Take pairs of an exact and a moved result. The least change counts, since the oracle may be flaky too."""
        changes = []
        for exact, moved in pairs:
            change: Array | float = np.inf
            if moved.shape == exact.shape:
                change = np.where(self._is_counted, moved.astype(np.float64) - exact, 0)
            changes.append(_norm_and_max(_nan_as_inf(change)))
        self._conditioning = np.maximum(self._conditioning, np.min(changes, 0))

    def excess(self) -> float:
        """The error as a multiple of the tolerance."""
        allowed = np.array([NUM_ROUNDINGS, NUM_ROUNDINGS_AT_WORST]) * (self._rounding + self._conditioning)
        ratios = np.nan_to_num(self._errors / allowed, nan=0.0, posinf=_MAX_ERROR)
        return min(float(ratios.max()), _MAX_ERROR)


def _largest_roundoff(arrays: list[Array]) -> float:
    return max(map(roundoff, filter(is_float, arrays)), default=0.0)


def _as_float64(array: Array) -> Array:
    """An array that holds no floats stays as it is."""
    if not is_float(array):
        return array
    return array.astype(np.float64)


def _scaled(array: Array, factors: Array) -> Array:
    if not is_float(array):
        return array
    return _clip_to_range(array.astype(np.float64) * factors, array)


def _perturbed(array: Array, change: Callable[[Array], Array]) -> Array:
    if not is_float(array) or not array.size:
        return array
    return _clip_to_range(change(array), array).astype(array.dtype)


def _flip_low_bit(array: Array) -> Array:
    """Zeros stay."""
    unsigned = f"u{array.itemsize}"
    flipped = np.asarray(array.view(unsigned) ^ 1, unsigned).view(array.dtype)
    return np.where(array == 0, array, flipped)


def _swap_ends(array: Array) -> Array:
    flat = array.flatten()
    flat[[0, -1]] = flat[[-1, 0]]
    return flat.reshape(array.shape)


def _clip_to_range(changed: Array, original: Array) -> Array:
    """Clip to the original's range, since a device aborts on a probability above 1. What is not finite stays."""
    original = original.astype(np.float64)
    is_finite = np.isfinite(original)
    low = min(original.min(initial=np.inf, where=is_finite), 0.0)
    high = max(original.max(initial=-np.inf, where=is_finite), 0.0)
    changed = np.asarray(changed).astype(np.float64)
    return np.where(is_finite & np.isfinite(changed), changed.clip(low, high), original)


def _share_different(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return 1.0
    return float(np.mean(actual != expected))


def _nan_as_inf(values: Any) -> Any:
    return np.nan_to_num(values, nan=np.inf, posinf=np.inf)


def _norm_and_max(values: Any) -> Array:
    return np.array([_norm(values), np.max(abs(values))])


def _norm(values: Any) -> float:
    return float(np.sqrt(np.square(values).sum()))


def _is_same(one: Array, other: Array) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
