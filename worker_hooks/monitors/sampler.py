"""Decides what the monitors measure in a step, and journals the figures at its end, so that the host waits once."""

import contextlib
import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from probe.storage import events
from probe.utils.globs import matches
from probe.worker_hooks.calls import FORWARD
from probe.worker_hooks.capture.module_registry import ModuleRegistry, Named
from probe.worker_hooks.config import Attention
from probe.worker_hooks.monitors import attention, spectra
from probe.worker_hooks.monitors.arrays import Arrays
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder

# It turns what the device has computed into figures by metric.
Finish = Callable[..., Mapping[str, float]]


class MonitorSampler:
    """Each place is measured at its first call in a monitored step."""

    def __init__(
        self,
        recorder: Recorder,
        names: ModuleRegistry,
        arrays: Arrays,
        built_in: tuple[Attention, ...] = (),
        is_gathered_later: Callable[[Any], bool] = lambda module: False,
    ) -> None:
        assert recorder.capture.monitors is not None
        self._recorder, self._names, self._arrays = recorder, names, arrays
        self._settings = recorder.capture.monitors
        self._declared = () if self._settings.attention is None else (*self._settings.attention, *built_in)
        self._unmatched = {
            name for each in self._settings.attention or () for name in each.names or [each.function] if name
        }
        recorder.policy.sites.track_unmatched("monitors.attention", self._unmatched)
        # Whether a module's weight is whole only later, inside the call.
        self._is_gathered_later = is_gathered_later
        self._seen: set[Hashable] = set()
        self._awaited: str | None = None
        self._last_input: tuple[weakref.ref[Any], tuple[Any, ...]] | None = None
        self._waiting: list[tuple[dict[str, Any], Finish, tuple[Any, ...]]] = []
        self._trainable: list[str] = []
        self._functions: Patches | None = None
        recorder.clock.on_step_begin(self._seen.clear)
        recorder.journal.derive_series(self._settings.every)
        recorder.clock.before_step_end(self._journal)
        # A compiler must find the functions as they were.
        recorder.on_pass_end(self.unwrap_functions)

    @property
    def is_due(self) -> bool:
        recorder = self._recorder
        inside = recorder.context.module
        is_selected = inside is None or (inside.phase == FORWARD and inside.site.is_selected)
        return recorder.policy.is_active and recorder.clock.step % self._settings.every == 0 and is_selected

    def on_module(self, named: Named, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As a module is entered."""
        with self._guarded():
            if self._recorder.policy.is_active and self._is_first("trainable"):
                self._note_trainable()
            if not self.is_due:
                return
            self._wrap_functions()
            name, weight = named.site.name, self._names.weight_of(module)
            if self._settings.spectra and weight is not None and len(weight.shape) > 1 and self._is_first(name):
                self._awaited = name if self._is_gathered_later(module) else None
                if self._awaited is None:
                    self._of_weight(name, weight)
                if args and len(weight.shape) == 2:
                    self._of_input(name, args[0])
            for declared in self._declared:
                if found := [glob for glob in declared.names if matches(glob, name, or_inside=False)]:
                    self._unmatched.difference_update(found)
                    self._of_declared(declared, getattr(module, self._names.forward_name(type(module))), args, kwargs)

    def on_linear(self, weight: Any) -> None:
        inside = self._recorder.context.module
        if self._awaited and inside and inside.site.name == self._awaited:
            with self._guarded():
                self._awaited = None
                self._of_weight(inside.site.name, weight)

    def on_attention(self, query: Any, key: Any, mask: Any, layout: str = "b,h,s,d", **options: Any) -> None:
        inside, arrays = self._recorder.context.module, self._arrays
        name = inside.site.name if inside else "attention"
        if self._settings.attention is None or not self._is_first(("attention", name)):
            return
        with self._guarded(), arrays.unobserved(query):
            queries, keys, masks = (arrays.values(each) for each in (query, key, mask))
            if queries and keys and (masks or mask is None):
                q, k = (attention.in_order(each[0], layout) for each in (queries, keys))
                scores = attention.Scores(q, k, attention.with_four_dims(masks[0]) if masks else None, **options)
                self._wait(name, "attention", None, attention.figures, attention.measure(scores, arrays))

    def unwrap_functions(self) -> None:
        if self._functions is not None:
            self._functions.undo()
            self._functions = None

    def _of_weight(self, module_name: str, weight: Any) -> None:
        def finish(*results: Any) -> dict[str, float]:
            found = spectra.figures(*results)
            return {"singular_value": math.sqrt(found[0]), "stable_rank": found[1]} if found else {}

        with self._arrays.unobserved(weight):
            if (values := self._arrays.values(weight)) and _is_float(values[0]):
                matrix = values[0].reshape(values[0].shape[0], -1)
                self._wait(f"{module_name}.weight", "weight", values[1], finish, spectra.iterate(matrix, self._arrays))

    def _of_input(self, name: str, tensor: Any) -> None:
        def finish(*results: Any) -> dict[str, float]:
            found = spectra.figures(*results)
            return {"eigenvalue": found[0] / num_rows, "stable_rank": found[1]} if found else {}

        with self._arrays.unobserved(tensor):
            if (values := self._arrays.values(tensor)) and _is_float(values[0]) and len(values[0].shape):
                matrix = values[0].reshape(-1, values[0].shape[-1])
                num_rows, last = len(matrix), self._last_input
                # The projections of attention, and those of a gated layer, take one input in turn.
                results = last[1] if last and last[0]() is tensor else spectra.iterate(matrix, self._arrays)
                self._last_input = (weakref.ref(tensor), results)
                self._wait(name, "input", values[1], finish, results)

    def _of_declared(self, declared: Attention, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(kwargs)
        with contextlib.suppress(TypeError, ValueError):  # a built-in has no signature
            given |= inspect.signature(function).bind_partial(*args, **kwargs).arguments
            given |= {
                str(at): given[name] for at, name in enumerate(inspect.signature(function).parameters) if name in given
            }
        given |= {str(index): value for index, value in enumerate(args)}
        if declared.query not in given or declared.key not in given:
            raise ValueError(f"attention has no argument {declared.query!r} or {declared.key!r}, only {list(given)}")
        options = {"mask_hides": declared.mask_hides, "is_causal": declared.causal, "scale": declared.scale}
        self.on_attention(
            given[declared.query], given[declared.key], given.get(declared.mask or ""), declared.layout, **options
        )

    def _wrap_functions(self) -> None:
        if self._functions is None:
            self._functions = Patches()
            for declared in self._declared:
                path, _, name = (declared.function or "").rpartition(".")
                if callable(original := getattr(sys.modules.get(path), name, None)):
                    self._functions.replace(sys.modules[path], name, self._watching(declared, original))

    def _watching(self, declared: Attention, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not self._arrays.is_traced() and self.is_due:
                self._unmatched.discard(declared.function or "")
                with self._guarded():
                    self._of_declared(declared, original, args, kwargs)
            return original(*args, **kwargs)

        return watched

    def _note_trainable(self) -> None:
        names = [site.name for site, each in self._names.parameters() if site.is_selected and each.requires_grad]
        if names != self._trainable:
            self._trainable = names
            self._recorder.journal.event(events.Trainable(frozenset(names)))

    def _wait(self, name: str, tensor: str, placement: int | None, finish: Finish, results: tuple[Any, ...]) -> None:
        head = {"seq": self._recorder.journal.next_seq(), "name": name, "tensor": tensor, "placement": placement}
        self._waiting.append((head, finish, results))

    def _journal(self) -> None:
        waiting, self._waiting, self._last_input = self._waiting, [], None
        for head, finish, results in waiting:
            with np.errstate(all="ignore"):
                figures = finish(*map(self._arrays.to_host, results))
            for metric, value in figures.items():
                self._recorder.journal.row("monitors", head["seq"], **head, slot="", metric=metric, value=float(value))

    def _is_first(self, key: Hashable) -> bool:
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


def _is_float(values: Any) -> bool:
    return "float" in str(values.dtype)
