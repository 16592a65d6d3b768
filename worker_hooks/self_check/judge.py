"""Whether an operator's result is as repeatable and as accurate as its dtype and its own conditioning allow."""

import contextlib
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
# A change counts as conditioning only as far as it exceeds this many times the oracle's scatter on equal inputs.
SCATTER_MARGIN = 4.0
# Where the oracle scatters, the noise is tried again this many times larger, if it then stays below the limit.
NOISE_GAIN = 1024.0
MAX_NOISE = 0.1
NUM_TIE_REPEATS = 8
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
        # Only the reference's finite elements are judged, and a NaN that comes and goes must count.
        if _num_nonfinite(again) > _num_nonfinite(outputs):
            outputs, again = again, outputs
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
            # Only all runs together show the scatter of an operator that has differed from itself.
            self._allow_for_conditioning(inputs, suspects, may_stop_early=check != "repeat")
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

    def _allow_for_conditioning(
        self, inputs: list[Array], suspects: "dict[int, _Difference]", *, may_stop_early: bool
    ) -> None:
        """Widen each tolerance by how far the exact result moves when the inputs are off by one rounding."""
        noise = max(difference.roundoff for difference in suspects.values())
        with contextlib.suppress(CannotRunError):
            self._measure_conditioning(inputs, suspects, noise, gain=1.0, may_stop_early=may_stop_early)
            # Sums in any order scatter as much as one rounding moves them, if the oracle is no more precise.
            is_hidden = any(difference.excess() > 1 and difference.has_scatter for difference in suspects.values())
            if is_hidden and noise * NOISE_GAIN <= MAX_NOISE:
                self._measure_conditioning(inputs, suspects, noise, gain=NOISE_GAIN, may_stop_early=may_stop_early)

    def _measure_conditioning(
        self,
        inputs: list[Array],
        suspects: "dict[int, _Difference]",
        noise: float,
        *,
        gain: float,
        may_stop_early: bool,
    ) -> None:
        """The oracle is the operator itself, so each run is made twice: its own noise must not widen the tolerance."""
        oracle = self._subject.oracle
        exact = oracle(inputs)
        for noisy in self._noisy_inputs(inputs, noise * gain):
            moved_runs = [oracle(noisy), oracle(noisy)]
            exact_runs = [exact, oracle(inputs)]
            for index, difference in suspects.items():
                difference.allow_for([run[index] for run in exact_runs], [run[index] for run in moved_runs], gain)
            if may_stop_early and all(difference.excess() <= 1 for difference in suspects.values()):
                return

    def _noisy_inputs(self, inputs: list[Array], noise: float) -> Iterator[list[Array]]:
        """The inputs with each float moved up or down by the share `noise`, at random."""
        for _ in range(NUM_NOISES):
            signs = [self._rng.integers(0, 2, array.shape, np.int8) * 2 - 1 for array in inputs]
            for shift in (noise, -noise):
                yield [_scaled(array, 1 + shift * sign) for array, sign in zip(inputs, signs, strict=True)]

    def _is_tied(self, inputs: list[Array], index: int) -> bool:
        """Whether noise of one rounding changes that result too, and it is repeatable once no two values are equal."""
        oracle = self._subject.oracle
        noise = _largest_roundoff(inputs)
        try:
            exact = oracle(inputs)[index]
            if all(_is_same(exact, oracle(noisy)[index]) for noisy in self._noisy_inputs(inputs, noise)):
                return False
            untied = [self._without_ties(array, noise) for array in inputs]
            first = oracle(untied)[index]
            if all(_is_same(first, oracle(untied)[index]) for _ in range(NUM_TIE_REPEATS)):
                return True
        except CannotRunError:
            return False
        # It may round its inputs, and so have ties of its own.
        if _may_be_indices(first, inputs):
            raise CannotRunError("its indices differ from run to run, perhaps at ties")
        return False

    def _without_ties(self, array: Array, noise: float) -> Array:
        """Each float moves towards zero by a share of its own, and zeros become tiny values."""
        if not is_float(array):
            return array
        values = array.astype(np.float64)
        shares = max(noise, 2.0**-16) * self._rng.uniform(0, 1, array.shape)
        return np.where(values == 0, shares * 2.0**-64, values * (1 - shares))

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
        # By the gain of the noise, the most that it has moved the oracle's result.
        self._changes: dict[float, Array] = {}
        # The most that the oracle has differed from itself.
        self._scatter = np.zeros(2)
        self.error = min(float((self._errors / magnitudes.clip(min=floor)).max()), _MAX_ERROR)

    @property
    def has_scatter(self) -> bool:
        return bool(self._scatter.any())

    def allow_for(self, exact_runs: list[Array], moved_runs: list[Array], gain: float) -> None:
        """Take two of the oracle's results on the inputs, and two on inputs with `gain` roundings of noise."""
        change = np.min([self._distance(exact, moved) for exact in exact_runs for moved in moved_runs], 0)
        self._changes[gain] = np.maximum(self._changes.get(gain, 0), change)
        self._scatter = np.max([self._scatter, self._distance(*exact_runs), self._distance(*moved_runs)], 0)

    def _distance(self, one: Array, other: Array) -> Array:
        if _is_same(one, other):
            return np.zeros(2)
        if one.shape != other.shape or one.shape != self._is_counted.shape:
            return np.full(2, np.inf)
        one = one.astype(np.float64)
        other = other.astype(np.float64)
        is_equal = (one == other) | (np.isnan(one) & np.isnan(other))
        return _norm_and_max(_nan_as_inf(np.where(self._is_counted & ~is_equal, one - other, 0)))

    def _conditioning(self) -> Array:
        conditioning = np.zeros(2)
        for gain, change in self._changes.items():
            # fmax passes over the NaN of an infinite change less an infinite scatter.
            conditioning = np.fmax(conditioning, (change - SCATTER_MARGIN * self._scatter) / gain)
        return conditioning

    def excess(self) -> float:
        """The error as a multiple of the tolerance."""
        allowed = np.array([NUM_ROUNDINGS, NUM_ROUNDINGS_AT_WORST]) * (self._rounding + self._conditioning())
        ratios = np.nan_to_num(self._errors / allowed, nan=0.0, posinf=_MAX_ERROR)
        return min(float(ratios.max()), _MAX_ERROR)


def _may_be_indices(result: Array, inputs: list[Array]) -> bool:
    largest_size = max((array.size for array in inputs), default=0)
    return not is_float(result) and bool(((result >= 0) & (result < largest_size)).all())


def _num_nonfinite(arrays: list[Array]) -> int:
    return sum(int(np.count_nonzero(~np.isfinite(array))) for array in filter(is_float, arrays))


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
