"""Notices microbatches whose mean losses count alike, though they have very different numbers of tokens."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from probe.worker_hooks.capture.observations import Reading
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.autograd_graph import kind_of, walk
from probe.worker_hooks.torch.observers.observer import Backward, Observer, Update

NUM_FIRST_UPDATES = 8
# Of them. The last batch of an epoch may be short.
MIN_UNEVEN_UPDATES = 3
MIN_RATIO = 1.5
MAX_MICROBATCHES = 256
MAX_NODES = 100
_NONE, _MEAN = 0, 1


@dataclass
class _Microbatch:
    """Of its one negative log-likelihood."""

    step: int
    stack: int
    model: str
    num_classes: int
    # Of a mean. Without one, the gradient has a value for each token.
    num_tokens: Reading | None
    gradient: Reading | None = None

    def tokens_and_weight(self) -> tuple[float, float] | None:
        """How many tokens count, and how much they count together. None unless all of them count alike."""
        gradient = self.gradient and self.gradient.statistics
        if not gradient or not self.gradient or gradient.max <= 0:
            return None
        if self.num_tokens is not None:
            total = self.num_tokens.statistics
            return (total.max, gradient.max) if total and total.max > 0 else None
        count = math.prod(self.gradient.meta.shape or ()) - gradient.num_zero
        if not math.isclose(gradient.norm, gradient.max * math.sqrt(count), rel_tol=0.01):
            return None
        return count, count * gradient.max


class TokenWeightObserver(Observer):
    """The gradient that reaches the loss's node tells what a microbatch counts, whatever the loop has done to it."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry) -> None:
        super().__init__(recorder, registry)
        self._num_updates = 0
        self._microbatches: list[_Microbatch] = []
        self._uneven_steps: list[int] = []
        self._handle: Any = None

    def before_backward(self, backward: Backward) -> None:
        self.after_backward()
        if self._num_updates >= NUM_FIRST_UPDATES or len(self._microbatches) >= MAX_MICROBATCHES:
            return
        if not backward.has_plain_graph or not backward.models:
            return
        losses = [node for node in walk(backward.roots, MAX_NODES) if kind_of(node) in ("NllLoss", "NllLoss2D")]
        if len(losses) != 1:
            return
        (node,) = losses
        total = compat.saved_tensor(node, "total_weight")
        scores = compat.output_shape(*node.next_functions[0])
        has_class_weights = compat.saved_tensor(node, "weight") is not None
        if total is None or has_class_weights or not scores or node._saved_reduction not in (_NONE, _MEAN):
            return
        num_tokens = self._observations.read(total) if node._saved_reduction == _MEAN else None
        model = min(model.site.name for model in backward.models)
        microbatch = _Microbatch(self._clock.step, backward.stack, model, scores[len(scores) > 1], num_tokens)
        self._microbatches.append(microbatch)
        self._handle = node.register_prehook(functools.partial(self._before_node, microbatch))

    def after_backward(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def after_update(self, update: Update) -> None:
        self._num_updates += 1
        microbatches = self._microbatches
        self._microbatches = []
        if len(microbatches) > 1 and len({(part.model, part.num_classes) for part in microbatches}) == 1:
            readings = [reading for part in microbatches for reading in (part.num_tokens, part.gradient)]
            self._observations.when_read(readings, functools.partial(self._judge, microbatches))

    def on_gap(self) -> None:
        self.after_backward()
        self._microbatches = []

    @compat.never_compiled
    def _before_node(self, microbatch: _Microbatch, gradients: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or gradients[0] is None:
            return
        try:
            microbatch.gradient = self._observations.read(gradients[0])
        except Exception as error:
            self._recorder.diagnostics.fail("the weights of tokens", error)

    def _judge(self, microbatches: list[_Microbatch]) -> None:
        measured = [found for part in microbatches if (found := part.tokens_and_weight())]
        if len(measured) < len(microbatches):
            return
        counts, weights = zip(*measured, strict=True)
        if max(counts) < MIN_RATIO * min(counts) or not math.isclose(min(weights), max(weights), rel_tol=0.02):
            return
        first = microbatches[0]
        self._uneven_steps.append(first.step)
        if len(self._uneven_steps) == MIN_UNEVEN_UPDATES:
            self._observations.report(
                "mean of means",
                f"the cross_entropy of {first.model}",
                self._uneven_steps[0],
                source=self._source(first.stack),
                fewest=min(counts),
                most=max(counts),
            )
