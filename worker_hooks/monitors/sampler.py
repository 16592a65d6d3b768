"""Decides what the monitors measure in a step, and journals the metrics at its end, so that the host waits once."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from probe.storage import events
from probe.utils.globs import matches
from probe.worker_hooks.calls import FORWARD
from probe.worker_hooks.capture.module_registry import ModuleEntry, ModuleRegistry
from probe.worker_hooks.config import Attention
from probe.worker_hooks.monitors import attention, spectra
from probe.worker_hooks.monitors.arrays import Arrays
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder

# It turns what the device has computed into values by metric.
ToMetrics = Callable[..., Mapping[str, float]]


class _Measurement(NamedTuple):
    """Results that stay on the device until the step ends, and the columns of their rows in the table `monitors`."""

    seq: int
    name: str
    tensor: str
    placement: int | None
    to_metrics: ToMetrics
    results: tuple[Any, ...]


class MonitorSampler:
    """Measures each weight, input and attention at its first call in a monitored step.

    `built_in` declares the framework's own attention functions. `is_gathered_later` says whether a module's weight is
    unsharded only inside its call, as under FSDP2. With `notes_trainable`, it also writes the event `trainable`.
    """

    def __init__(
        self,
        recorder: Recorder,
        registry: ModuleRegistry,
        arrays: Arrays,
        built_in: tuple[Attention, ...] = (),
        is_gathered_later: Callable[[Any], bool] = lambda module: False,
        *,
        notes_trainable: bool = False,
    ) -> None:
        assert recorder.capture.monitors is not None
        self._recorder = recorder
        self._registry = registry
        self._arrays = arrays
        self._settings = recorder.capture.monitors
        self._is_gathered_later = is_gathered_later
        self._notes_trainable = notes_trainable
        self._declared: tuple[Attention, ...] = ()
        self._unmatched: set[str] = set()
        if self._settings.attention is not None:
            self._declared = (*self._settings.attention, *built_in)
            self._unmatched = _declared_names(self._settings.attention)
        recorder.policy.sites.track_unmatched("monitors.attention", self._unmatched)
        self._seen: set[Hashable] = set()
        # The module whose weight is measured once it reaches `on_linear`.
        self._awaited: str | None = None
        # The input that was measured last, and its results.
        self._last_input: tuple[weakref.ref[Any], tuple[Any, ...]] | None = None
        self._pending: list[_Measurement] = []
        self._trainable: list[str] = []
        self._functions: Patches | None = None
        recorder.clock.on_step_begin(self._seen.clear)
        recorder.journal.derive_series(self._settings.every)
        recorder.clock.before_step_end(self._journal)
        # A compiler must find the functions as they were.
        recorder.on_pass_end(self.unwrap_functions)

    @property
    def is_due(self) -> bool:
        """Whether this step is monitored, and this thread is in no module or in the forward pass of a selected one."""
        recorder = self._recorder
        inside = recorder.context.module
        is_selected = inside is None or (inside.phase == FORWARD and inside.site.is_selected)
        return recorder.policy.is_active and recorder.clock.step % self._settings.every == 0 and is_selected

    def on_module(self, entry: ModuleEntry, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Measure a module that is being entered."""
        with self._guarded():
            if self._notes_trainable and self._recorder.policy.is_active and self._is_first("trainable"):
                self._note_trainable()
            if not self.is_due:
                return
            self._wrap_functions()
            name = entry.site.name
            if self._settings.spectra:
                self._measure_spectra(name, module, args)
            for declared in self._declared:
                globs = [glob for glob in declared.names if matches(glob, name, or_inside=False)]
                if globs:
                    self._unmatched.difference_update(globs)
                    forward = getattr(module, self._registry.forward_name(type(module)))
                    self._measure_declared(declared, forward, args, kwargs)

    def on_linear(self, weight: Any) -> None:
        """Measure a weight that was still sharded when its module was entered."""
        inside = self._recorder.context.module
        if self._awaited and inside and inside.site.name == self._awaited:
            with self._guarded():
                self._awaited = None
                self._measure_weight(inside.site.name, weight)

    def on_attention(self, query: Any, key: Any, mask: Any, layout: str = "b,h,s,d", **options: Any) -> None:
        """Measure a call of attention. `options` are the other fields of `attention.Scores`."""
        inside = self._recorder.context.module
        name = inside.site.name if inside else "attention"
        if self._settings.attention is None or not self._is_first(("attention", name)):
            return
        with self._guarded(), self._arrays.unobserved(query):
            local_query = self._local_values(query)
            local_key = self._local_values(key)
            local_mask = self._local_values(mask)
            if local_query is None or local_key is None:
                return
            if mask is not None and local_mask is None:
                return
            local_query = attention.to_bhsd(local_query, layout)
            local_key = attention.to_bhsd(local_key, layout)
            if local_mask is not None:
                local_mask = attention.with_four_dims(local_mask)
            scores = attention.Scores(local_query, local_key, local_mask, **options)
            self._defer(name, "attention", None, attention.metrics, attention.measure(scores, self._arrays))

    def unwrap_functions(self) -> None:
        """Put back the declared attention functions. The next monitored module call wraps them again."""
        if self._functions is not None:
            self._functions.undo()
            self._functions = None

    def _local_values(self, tensor: Any) -> Any:
        found = self._arrays.values(tensor)
        if found is None:
            return None
        values, _ = found
        return values

    def _measure_spectra(self, name: str, module: Any, args: tuple[Any, ...]) -> None:
        weight = self._registry.weight_of(module)
        if weight is None or len(weight.shape) < 2 or not self._is_first(name):
            return
        if self._is_gathered_later(module):
            self._awaited = name
        else:
            self._awaited = None
            self._measure_weight(name, weight)
        if args and len(weight.shape) == 2:
            self._measure_input(name, args[0])

    def _measure_weight(self, module_name: str, weight: Any) -> None:
        with self._arrays.unobserved(weight):
            found = self._arrays.values(weight)
            if found is None:
                return
            values, placement = found
            if not _is_float(values):
                return
            matrix = values.reshape(values.shape[0], -1)
            results = spectra.iterate(matrix, self._arrays)
            self._defer(f"{module_name}.weight", "weight", placement, spectra.weight_metrics, results)

    def _measure_input(self, name: str, tensor: Any) -> None:
        with self._arrays.unobserved(tensor):
            found = self._arrays.values(tensor)
            if found is None:
                return
            values, placement = found
            if not _is_float(values) or not len(values.shape):
                return
            matrix = values.reshape(-1, values.shape[-1])
            results = self._iterate_once(tensor, matrix)
            to_metrics = functools.partial(spectra.input_metrics, num_rows=len(matrix))
            self._defer(name, "input", placement, to_metrics, results)

    def _iterate_once(self, tensor: Any, matrix: Any) -> tuple[Any, ...]:
        """The projections of attention, and those of a gated layer, take one input in turn. They share its results."""
        if self._last_input is not None:
            last_tensor, results = self._last_input
            if last_tensor() is tensor:
                return results
        results = spectra.iterate(matrix, self._arrays)
        self._last_input = (weakref.ref(tensor), results)
        return results

    def _measure_declared(
        self, declared: Attention, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        given = _by_name_and_position(function, args, kwargs)
        if declared.query not in given or declared.key not in given:
            raise ValueError(f"attention has no argument {declared.query!r} or {declared.key!r}, only {list(given)}")
        self.on_attention(
            given[declared.query],
            given[declared.key],
            given.get(declared.mask or ""),
            declared.layout,
            mask_hides=declared.mask_hides,
            is_causal=declared.causal,
            scale=declared.scale,
        )

    def _wrap_functions(self) -> None:
        if self._functions is not None:
            return
        self._functions = Patches()
        for declared in self._declared:
            if declared.function is None:
                continue
            module_path, _, name = declared.function.rpartition(".")
            original = getattr(sys.modules.get(module_path), name, None)
            if callable(original):
                self._functions.replace(sys.modules[module_path], name, self._watching(declared, original))

    def _watching(self, declared: Attention, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self._arrays.is_traced() and self.is_due:
                self._unmatched.discard(declared.function or "")
                with self._guarded():
                    self._measure_declared(declared, original, args, kwargs)
            return original(*args, **kwargs)

        return watched

    def _note_trainable(self) -> None:
        names = []
        for site, parameter in self._registry.parameters():
            if site.is_selected and parameter.requires_grad:
                names.append(site.name)
        if names != self._trainable:
            self._trainable = names
            self._recorder.journal.event(events.Trainable(frozenset(names)))

    def _defer(
        self, name: str, tensor: str, placement: int | None, to_metrics: ToMetrics, results: tuple[Any, ...]
    ) -> None:
        seq = self._recorder.journal.next_seq()
        self._pending.append(_Measurement(seq, name, tensor, placement, to_metrics, results))

    def _journal(self) -> None:
        pending, self._pending = self._pending, []
        self._last_input = None
        for measurement in pending:
            with np.errstate(all="ignore"):
                metrics = measurement.to_metrics(*map(self._arrays.to_host, measurement.results))
            for metric, value in metrics.items():
                self._recorder.journal.row(
                    "monitors",
                    measurement.seq,
                    seq=measurement.seq,
                    name=measurement.name,
                    tensor=measurement.tensor,
                    placement=measurement.placement,
                    slot="",
                    metric=metric,
                    value=float(value),
                )

    def _is_first(self, key: Hashable) -> bool:
        """Whether this is the first time in this step that `key` is asked about."""
        is_first = key not in self._seen
        self._seen.add(key)
        return is_first

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._recorder.diagnostics.fail("some monitors", error)


def _declared_names(declarations: tuple[Attention, ...]) -> set[str]:
    """Of each declaration its module patterns, or else its function."""
    names: set[str] = set()
    for declared in declarations:
        if declared.names:
            names.update(declared.names)
        elif declared.function:
            names.add(declared.function)
    return names


def _by_name_and_position(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, each under its parameter's name and under its position as text."""
    given = dict(kwargs)
    with contextlib.suppress(TypeError, ValueError):  # a built-in has no signature
        signature = inspect.signature(function)
        given |= signature.bind_partial(*args, **kwargs).arguments
        for position, name in enumerate(signature.parameters):
            if name in given:
                given[str(position)] = given[name]
    for position, value in enumerate(args):
        given[str(position)] = value
    return given


def _is_float(values: Any) -> bool:
    return "float" in str(values.dtype)
