"""Whether an operator's result is as repeatable and as accurate as its dtype and its own conditioning allow."""

import math
from collections.abc import Iterator, Sequence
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


class CannotRunError(Exception):
    """The operator has no kernel for this, or would have a side effect."""


class Subject(Protocol):
    inputs: list[Array]

    @property
    def inner_roundoff(self) -> float:
        """That of the narrowest arithmetic that it may use inside, apart from its tensors' dtypes."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """As the job ran it."""

    def oracle(self, inputs: Sequence[Array]) -> list[Array]:
        """In higher precision, or on the CPU."""

    def pull_back(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array | None]:
        """The oracle's own gradient for each input, by the operator's backward."""


class Fault(NamedTuple):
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
    return float(float_limits(array.dtype).eps) / 2


class Judge:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._chance = subject, np.random.default_rng(0)

    def repeat(self, outputs: list[Array], *, is_random: bool) -> Fault | None:
        """Atomic additions may come in any order, so a difference counts only beyond rounding."""
        subject = self._subject
        again = subject.run(subject.inputs)
        if all(map(_is_same, outputs, again)):
            return None
        return self._compare("repeat", subject.inputs, outputs, again, may_condition=not is_random)

    def accuracy(self, outputs: list[Array]) -> Fault | None:
        inputs = self._subject.inputs
        return self._compare("oracle", inputs, outputs, self._subject.oracle(inputs))

    def stability(self) -> tuple[Fault, list[Array]] | None:
        """The accuracy on inputs nearby. Returns those too."""
        for name, inputs in self._perturbations():
            if fault := self._compare("perturbed", inputs, self._subject.run(inputs), self._subject.oracle(inputs)):
                return fault._replace(perturbation=name), inputs
        return None

    def gradient(self) -> Fault | None:
        subject = self._subject
        inputs = [each.astype(np.float64) if is_float(each) else each for each in subject.inputs]
        outputs = subject.oracle(inputs)
        cotangents = [self._chance.standard_normal(each.shape) for each in outputs]
        for index, own in enumerate(subject.pull_back(inputs, cotangents)):
            # A gradient that is scaled or reversed on its way through an identity is meant to be.
            if own is None or not np.isfinite(own).all() or any(_is_same(each, inputs[index]) for each in outputs):
                continue
            errors = (self._gradient_error(inputs, index, own, cotangents, step) for step in GRADIENT_STEPS)
            least = math.inf
            while least > MAX_GRADIENT_ERROR and (error := next(errors, None)) is not None:
                least = min(least, error)
            if least > MAX_GRADIENT_ERROR:
                return Fault("gradient", least, MAX_GRADIENT_ERROR, index)
        return None

    def _gradient_error(
        self, inputs: list[Array], index: int, own: Array, cotangents: list[Array], step: float
    ) -> float:
        x, pairs = inputs[index], []
        for _ in range(3):
            # Relative to each element, so that none changes its sign. The extremes stay, so that none leaves a domain.
            direction = self._chance.uniform(-1, 1, x.shape) * np.where(np.isfinite(x), x, 0)
            direction = np.where((x == x.max()) | (x == x.min()), 0, direction) if x.size > 2 else direction
            ends = [
                self._subject.oracle([*inputs[:index], x + way * step * direction, *inputs[index + 1 :]])
                for way in (1, -1)
            ]
            changes = zip(*ends, cotangents, strict=True)
            slope = sum(np.nansum((high - low) * each) for high, low, each in changes if is_float(high)) / (2 * step)
            pairs.append((slope, (own * direction).sum()))
        measured, claimed = np.array(pairs).T
        # Where the result stands still, as after rounding, a gradient is passed straight through on purpose.
        return _norm(measured - claimed) / _norm(measured) if measured.any() else 0.0

    def _compare(
        self,
        check: str,
        inputs: list[Array],
        outputs: list[Array],
        expected: list[Array],
        *,
        may_condition: bool = True,
    ) -> Fault | None:
        suspects = []
        for index, (own, right) in enumerate(zip(outputs, expected, strict=False)):
            if own.shape != right.shape or not is_float(own):
                # An index or a truth value may flip at a tie, when the precision changes.
                if check == "repeat" and not _is_same(own, right) and not self._is_tied(inputs, index):
                    return Fault(check, float(np.mean(own != right)) if own.shape == right.shape else 1.0, 0.0, index)
            elif own.size and _Difference(own, right, self._roundoff(own, inputs)).excess() > 1:
                suspects.append((index, _Difference(own, right, self._roundoff(own, inputs))))
        if suspects and may_condition:
            self._condition(inputs, suspects)
        faults = (
            Fault(check, each.error, each.error / each.excess(), index) for index, each in suspects if each.excess() > 1
        )
        return next(faults, None)

    def _roundoff(self, output: Array, inputs: list[Array]) -> float:
        """That of the narrowest dtype, and what a long sum in float32 adds to it."""
        narrowest = max(self._subject.inner_roundoff, *(roundoff(each) for each in (output, *inputs) if is_float(each)))
        num_terms = max((max(*each.shape, each.size // output.size, 1) for each in inputs), default=1)
        return narrowest + min(narrowest, 2.0**-24) * math.sqrt(num_terms)

    def _condition(self, inputs: list[Array], suspects: "list[tuple[int, _Difference]]") -> None:
        """How far the exact result moves when the inputs are off by one rounding."""
        size = max(each.roundoff for _, each in suspects)
        try:
            exact = [self._subject.oracle(inputs) for _ in range(2)]
            for noisy in self._noises(inputs, size):
                moved = [self._subject.oracle(noisy) for _ in range(2)]
                for index, difference in suspects:
                    difference.allow_for([(one[index], other[index]) for one in exact for other in moved])
                if all(each.excess() <= 1 for _, each in suspects):
                    return
        except CannotRunError:
            return

    def _noises(self, inputs: list[Array], size: float) -> Iterator[list[Array]]:
        for _ in range(NUM_NOISES):
            signs = [self._chance.integers(0, 2, each.shape, np.int8) * 2 - 1 for each in inputs]
            for way in (size, -size):
                pairs = zip(inputs, signs, strict=True)
                yield [_within(x.astype(np.float64) * (1 + way * sign), x) if is_float(x) else x for x, sign in pairs]

    def _is_tied(self, inputs: list[Array], index: int) -> bool:
        """Whether noise of one rounding changes that result too."""
        size = max((roundoff(each) for each in inputs if is_float(each)), default=0.0)
        try:
            exact = self._subject.oracle(inputs)[index]
            return any(not _is_same(exact, self._subject.oracle(each)[index]) for each in self._noises(inputs, size))
        except CannotRunError:
            return False

    def _perturbations(self) -> Iterator[tuple[str, list[Array]]]:
        inputs = self._subject.inputs

        def noise(x: Array) -> Array:
            return x.astype(np.float64) * (1 + 8 * roundoff(x) * self._chance.uniform(-1, 1, x.shape))

        def flip(x: Array) -> Array:
            return np.where(x == 0, x, np.asarray(x.view(f"u{x.itemsize}") ^ 1, f"u{x.itemsize}").view(x.dtype))

        def swap(x: Array) -> Array:
            flat = x.flatten()
            flat[[0, -1]] = flat[[-1, 0]]
            return flat.reshape(x.shape)

        for name, change in (("noise", noise), ("a flipped low bit", flip), ("swapped values", swap)):
            yield name, [_within(change(x), x).astype(x.dtype) if is_float(x) and x.size else x for x in inputs]


class _Difference:
    """Of one output from the right one, over the elements where the right one fits the dtype."""

    def __init__(self, own: Array, right: Array, unit: float) -> None:
        limits, right = float_limits(own.dtype), right.astype(np.float64)
        self._is_counted = abs(right) < float(limits.max) * (1 - unit)
        right = np.where(self._is_counted, right, 0)
        error = np.nan_to_num(np.where(self._is_counted, own.astype(np.float64) - right, 0), nan=np.inf, posinf=np.inf)
        # Below float16's smallest normal value the spacing is even, and other dtypes may be flushed to zero there.
        floor = float(limits.tiny) * (unit if own.dtype == np.float16 else 1)
        self.roundoff, self._errors = unit, _sizes(error)
        self._rounding = unit * _sizes(right) + floor * np.array([math.sqrt(own.size), 1])
        self._conditioning = np.zeros(2)
        self.error = min(float((self._errors / _sizes(right).clip(min=floor)).max()), 1e30)

    def allow_for(self, pairs: list[tuple[Array, Array]]) -> None:
        """Exact and moved results. The least change counts, since a flaky operator's oracle is flaky too."""
        changes = (
            np.where(self._is_counted, moved.astype(np.float64) - exact, 0) if moved.shape == exact.shape else np.inf
            for exact, moved in pairs
        )
        least = np.min([_sizes(np.nan_to_num(each, nan=np.inf, posinf=np.inf)) for each in changes], 0)
        self._conditioning = np.maximum(self._conditioning, least)

    def excess(self) -> float:
        allowed = np.array([NUM_ROUNDINGS, NUM_ROUNDINGS_AT_WORST]) * (self._rounding + self._conditioning)
        return min(float(np.nan_to_num(self._errors / allowed, nan=0.0, posinf=1e30).max()), 1e30)


def _within(changed: Array, original: Array) -> Array:
    """Inside the original's range, for a device aborts on a probability above 1. What is not finite stays."""
    wide = original.astype(np.float64)
    is_finite = np.isfinite(wide)
    low, high = wide.min(initial=np.inf, where=is_finite), wide.max(initial=-np.inf, where=is_finite)
    low, high = min(low, 0.0), max(high, 0.0)
    changed = np.asarray(changed).astype(np.float64)
    return np.where(is_finite & np.isfinite(changed), changed.clip(low, high), wide)


def _sizes(values: Any) -> Array:
    return np.array([_norm(values), np.max(abs(values))])


def _norm(values: Any) -> float:
    return float(np.sqrt(np.square(values).sum()))


def _is_same(one: Array, other: Array) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
