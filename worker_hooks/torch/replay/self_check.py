"""The self-check of torch's operators and of `autograd.Function`s, and fix mode."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from probe.worker_hooks.calls import Call
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.self_check.checker import Checker, Traits
from probe.worker_hooks.self_check.judge import CannotRunError
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.arguments import tensors_in, written_by
from probe.worker_hooks.torch.device.device_reader import WITHOUT_FLOAT64
from probe.worker_hooks.torch.hooks.collectives import current_phase
from probe.worker_hooks.torch.hooks.modules import TorchModules
from probe.worker_hooks.torch.reader import PLAIN_TYPES, TorchReader
from probe.worker_hooks.torch.replay.isolated_runner import IsolatedRunner, Replayable
from probe.worker_hooks.torch.replay.shadow_precision import ShadowPrecision

# They have several right answers, or answers that are about the dtype itself.
_WITHOUT_ORACLE = ("linalg", "svd", "eig", "lu_", "nextafter", "frexp", "unique", "hist", "quantize")
# They touch files, streams or the overflow flag, or end the process.
_NEVER_AGAIN = ("from_file", "save", "print", "assert", "record_stream", "float_status", "_amp_", "pin_memory")
_PLAIN_VALUES = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
# All else that they return is state for their backward, in part unwritten.
_FIRST_RESULT_ONLY = (
    "attention",
    "attention_for_cpu",
    "attention_forward",
    "attention_overrideable",
    "cudnn_batch_norm",
)


class Checks:
    def __init__(self, recorder: Recorder, reader: TorchReader, modules: TorchModules) -> None:
        self._recorder, self._reader, self._modules = recorder, reader, modules
        self._checker, self._runner = Checker(recorder), IsolatedRunner(recorder.context)
        self._oracle = recorder.capture.self_check.oracle

    def install(self, patches: Patches) -> None:
        """Below `Function.apply`, so that an alias of that from before is seen too."""

        @compat.transparent
        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            run, recorder = compat.bound_apply(cls), self._recorder
            is_own = cls.__module__.startswith("torch.") or recorder.context.is_isolated or compat.is_being_traced()
            return run(*args, **kwargs) if is_own or not recorder.policy.is_on else self._apply(cls, run, args, kwargs)

        patches.replace(compat.FUNCTION_BASE, "apply", classmethod(apply))
        patches.on_undo(self._runner.close)

    def run_operator(self, name: str, call: Call | None, func: Any, args: Any, kwargs: Any) -> Any:
        """Of one that computes something. `call` is None unless it is selected."""
        run = functools.partial(compat.call_operator, func, args, kwargs)
        is_fixed = self._is_fixed(name)
        if not isinstance(func, torch._ops.OpOverload) or any(word in name for word in _NEVER_AGAIN):
            return run()
        subject = self._subject(name, func, (args, kwargs)) if call or is_fixed else None
        if subject is None:
            return run()
        subject.results_of = functools.partial(_results_of, name, func)
        if not name.startswith("aten.") or torch.Tag.nondeterministic_seeded in func.tags:
            subject.keep_random_state()
        output = run()
        results = subject.results_of(output, (args, kwargs))
        if is_fixed:
            self._fix(name, subject, results)
        elif call:
            self._check(call, subject, (args, kwargs), results)
        return output

    @compat.never_compiled
    def _apply(self, cls: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder, name, inside = self._recorder, f"function.{cls.__name__}", self._recorder.context.module
        if self._is_fixed(name):
            self._checker.note_fixed(name)
            return _widely(run, args, kwargs)
        site = recorder.policy.sites.get("op", name, inside.site.name if inside else None)
        is_wanted = (
            recorder.policy.is_active and recorder.policy.in_scope and site.is_selected and not compat.is_in_backward()
        )
        subject = self._subject(name, run, (args, kwargs)) if is_wanted else None
        if subject is None:
            return run(*args, **kwargs)
        stack, text = self._modules.stack(sys._getframe()), recorder.pytree.arguments(args, kwargs)[1]
        call = recorder.writer.begin(site, current_phase(recorder), recorder.clock.microbatch, stack, text)
        subject.keep_random_state()
        num_collectives = recorder.communication.num_events
        output = run(*args, **kwargs)
        if num_collectives == recorder.communication.num_events:
            self._check(call, subject, (args, kwargs), tensors_in(output))
        else:
            self._checker.skip(name, "it communicates")
        return output

    def _is_fixed(self, name: str) -> bool:
        inside = self._recorder.context.module
        return self._checker.is_fixed(name, inside.site.name if inside else None)

    def _subject(self, name: str, function: Callable[..., Any], arguments: Any) -> Replayable | None:
        try:
            with compat.unobserved():
                leaves, tensors = tree_leaves(arguments), tensors_in(arguments)
                if not all(isinstance(each, (torch.Tensor, torch.Generator, *_PLAIN_VALUES)) for each in leaves):
                    self._checker.skip(name, "it takes objects that can't be copied")
                elif not all(map(self._is_plain, tensors)):
                    self._checker.skip(name, "it takes tensors that can't be copied")
                elif tensors:
                    return Replayable(name, function, arguments, self._reader, self._oracle)
        except Exception as error:
            self._recorder.diagnostics.fail("the self-check", error)
        return None

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        is_ready = not (self._recorder.communication.pending and self._reader.is_in_flight(tensor))
        return type(tensor) in PLAIN_TYPES and self._reader.is_plain(tensor) and not tensor.is_complex() and is_ready

    def _check(self, call: Call, subject: Replayable, arguments: Any, results: list[torch.Tensor]) -> None:
        recorder, name = self._recorder, call.site.name
        try:
            with compat.unobserved():
                if not results or not all(map(self._is_plain, results)):
                    return
                traits = Traits(
                    has_oracle=not subject.has_drawn() and not any(word in name for word in _WITHOUT_ORACLE),
                    # A device has one thread for all backward passes, and the job's would be waiting for ours.
                    has_own_backward=not name.startswith("aten.") and not compat.is_in_backward(),
                    device=str(subject.device),
                )
                slots = {id(tensor): slot for slot, tensor in reversed(recorder.pytree.arguments(*arguments)[0])}
                outputs, names = (
                    list(map(self._reader.to_array, results)),
                    [slots[id(each)] for each in subject.tensors],
                )
                with self._reader.devices.shielded(subject.device):
                    self._runner.run(lambda: self._checker.check(call, subject, names, outputs, traits), subject.device)
        except Exception as error:
            recorder.diagnostics.fail("the self-check", error)

    def _fix(self, name: str, subject: Replayable, results: list[torch.Tensor]) -> None:
        try:
            with compat.unobserved():
                floats = any(each.is_floating_point() for each in subject.tensors)
                if floats and not subject.has_drawn():
                    wide = self._runner.run(lambda: torch.no_grad()(subject.widely)(subject.inputs), subject.device)
                    for own, right in zip(results, wide, strict=True):
                        own.data.copy_(right) if own.shape == right.shape else None
                    self._checker.note_fixed(name)
        except CannotRunError as reason:
            self._recorder.diagnostics.warn(
                f"fix {name}", f"fix mode leaves {name} as it is, for it has no oracle: {reason}"
            )
        except Exception as error:
            self._recorder.diagnostics.fail("fix mode", error)


def _results_of(name: str, operator: Any, output: Any, arguments: Any) -> list[torch.Tensor]:
    results = list({id(each): each for each in (*tensors_in(output), *written_by(operator, arguments))}.values())
    return results[:1] if name.endswith(_FIRST_RESULT_ONLY) else results


def _widely(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Under autograd, so that its backward is computed as widely. Its results take the dtype of its first float."""
    first = next((each for each in tensors_in((args, kwargs)) if each.is_floating_point()), None)
    if first is None:
        return run(*args, **kwargs)
    wide = torch.float32 if first.device.type in WITHOUT_FLOAT64 else torch.float64

    def cast(value: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, value)

    args, kwargs = cast((args, kwargs), wide)
    with ShadowPrecision(wide) as shadows:
        output = run(*args, **kwargs)
    handed_on = cast(output, first.dtype)
    with compat.unobserved():
        for own, result in zip(tensors_in(handed_on), tensors_in(output), strict=True):
            if (right := shadows.result(result)) is not result:
                own.data = right.to(own.dtype)
    return handed_on
