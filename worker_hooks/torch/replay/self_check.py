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
from probe.worker_hooks.torch.redispatch import call_operator
from probe.worker_hooks.torch.replay.isolated_runner import IsolatedRunner
from probe.worker_hooks.torch.replay.replayable import Replayable
from probe.worker_hooks.torch.replay.shadow_precision import ShadowPrecision

# They have several right answers, or answers that are about the dtype itself.
_WITHOUT_ORACLE = ("linalg", "svd", "eig", "lu_", "nextafter", "frexp", "unique", "hist", "quantize")
# They touch files, streams or the overflow flag, or end the process.
_NEVER_REPLAYED = ("from_file", "save", "print", "assert", "record_stream", "float_status", "_amp_", "pin_memory")
_COPYABLE_TYPES = (
    torch.Tensor,
    compat.Generator,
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


class SelfCheckHooks:
    """Intercepts calls, and has each checked or, in fix mode, recomputed in high precision."""

    def __init__(self, recorder: Recorder, reader: TorchReader, modules: TorchModules) -> None:
        self._recorder = recorder
        self._reader = reader
        self._modules = modules
        self._checker = Checker(recorder)
        self._runner = IsolatedRunner(recorder.context)
        self._oracle = recorder.capture.self_check.oracle

    def install(self, patches: Patches) -> None:
        """Patch the method that `Function.apply` calls, so that an earlier alias of `apply` is seen too."""

        @compat.transparent
        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            run = compat.bound_apply(cls)
            recorder = self._recorder
            is_exempt = cls.__module__.startswith("torch.") or recorder.context.is_isolated or compat.is_being_traced()
            if is_exempt or not recorder.policy.is_on:
                return run(*args, **kwargs)
            return self._apply(cls, run, args, kwargs)

        patches.replace(compat.FUNCTION_BASE, "apply", classmethod(apply))
        patches.on_undo(self._runner.close)

    def run_operator(self, name: str, call: Call | None, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator that computes something, then check or fix it. `call` is None unless it is selected."""
        run = functools.partial(call_operator, func, args, kwargs)
        is_fixed = self._is_fixed(name)
        if not isinstance(func, torch._ops.OpOverload) or any(word in name for word in _NEVER_REPLAYED):
            return run()
        if not call and not is_fixed:
            return run()
        subject = self._subject(name, func, (args, kwargs))
        if subject is None:
            return run()
        subject.results_of = functools.partial(_results_of, name, func)
        if not name.startswith("aten.") or torch.Tag.nondeterministic_seeded in func.tags:
            subject.save_random_state()
        output = run()
        results = subject.results_of(output, (args, kwargs))
        if is_fixed:
            self._fix(name, subject, results)
        elif call:
            self._check(call, subject, (args, kwargs), results)
        return output

    @compat.never_compiled
    def _apply(self, cls: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a user's `autograd.Function`, and check or fix it."""
        recorder = self._recorder
        policy = recorder.policy
        name = f"function.{cls.__name__}"
        if self._is_fixed(name):
            self._checker.note_fixed(name)
            return _apply_in_high_precision(run, args, kwargs)
        site = policy.sites.get("op", name, self._current_module())
        is_wanted = policy.is_active and policy.in_scope and site.is_selected and not compat.is_in_backward()
        if not is_wanted:
            return run(*args, **kwargs)
        subject = self._subject(name, run, (args, kwargs))
        if subject is None:
            return run(*args, **kwargs)

        stack = self._modules.stack(sys._getframe())
        text = recorder.pytree.arguments(args, kwargs)[1]
        call = recorder.writer.begin(site, current_phase(recorder), recorder.clock.microbatch, stack, text)
        subject.save_random_state()
        num_collectives = recorder.communication.num_events
        output = run(*args, **kwargs)
        if num_collectives == recorder.communication.num_events:
            self._check(call, subject, (args, kwargs), tensors_in(output))
        else:
            self._checker.skip(name, "it communicates")
        return output

    def _current_module(self) -> str | None:
        call = self._recorder.context.module
        return call.site.name if call else None

    def _is_fixed(self, name: str) -> bool:
        return self._checker.is_fixed(name, self._current_module())

    def _subject(self, name: str, function: Callable[..., Any], arguments: Any) -> Replayable | None:
        """A copy of the call, or None if it can't be run again."""
        try:
            with compat.unobserved():
                tensors = tensors_in(arguments)
                if not all(isinstance(leaf, _COPYABLE_TYPES) for leaf in tree_leaves(arguments)):
                    self._checker.skip(name, "it takes objects that can't be copied")
                elif not all(map(self._is_plain, tensors)):
                    self._checker.skip(name, "it takes tensors that can't be copied")
                elif tensors:
                    return Replayable(name, function, arguments, self._reader, self._oracle)
        except Exception as error:
            self._recorder.diagnostics.fail("the self-check", error)
        return None

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        if self._recorder.communication.pending and self._reader.is_in_flight(tensor):
            return False
        return type(tensor) in PLAIN_TYPES and self._reader.is_plain(tensor) and not tensor.is_complex()

    def _check(self, call: Call, subject: Replayable, arguments: Any, results: list[torch.Tensor]) -> None:
        recorder = self._recorder
        name = call.site.name
        try:
            with compat.unobserved():
                if not results or not all(map(self._is_plain, results)):
                    return
                traits = Traits(
                    has_oracle=not subject.has_used_randomness() and not any(word in name for word in _WITHOUT_ORACLE),
                    # A device has one thread for all backward passes, and the job's would be waiting for ours.
                    has_own_backward=not name.startswith("aten.") and not compat.is_in_backward(),
                    device=str(subject.device),
                )
                found = recorder.pytree.arguments(*arguments)[0]
                # A tensor that is passed twice goes by its first slot.
                slot_by_id = {id(tensor): slot for slot, tensor in reversed(found)}
                slots = [slot_by_id[id(tensor)] for tensor in subject.tensors]
                outputs = list(map(self._reader.to_array, results))
                with self._reader.devices.preserving_overflow_flag(subject.device):
                    self._runner.run(lambda: self._checker.check(call, subject, slots, outputs, traits), subject.device)
        except Exception as error:
            recorder.diagnostics.fail("the self-check", error)

    def _fix(self, name: str, subject: Replayable, results: list[torch.Tensor]) -> None:
        """Overwrite an operator's results with those of a run in high precision."""

        def recompute() -> list[torch.Tensor]:
            with torch.no_grad():
                return subject.run_in_high_precision(subject.inputs)

        try:
            with compat.unobserved():
                has_floats = any(tensor.is_floating_point() for tensor in subject.tensors)
                if not has_floats or subject.has_used_randomness():
                    return
                precise_results = self._runner.run(recompute, subject.device)
                for result, precise in zip(results, precise_results, strict=True):
                    if result.shape == precise.shape:
                        result.data.copy_(precise)
                self._checker.note_fixed(name)
        except CannotRunError as reason:
            self._recorder.diagnostics.warn(
                f"fix {name}", f"fix mode leaves {name} as it is, for it has no oracle: {reason}"
            )
        except Exception as error:
            self._recorder.diagnostics.fail("fix mode", error)


def _results_of(name: str, operator: Any, output: Any, arguments: Any) -> list[torch.Tensor]:
    """The distinct tensors that an operator has returned or written."""
    by_id = {id(tensor): tensor for tensor in (*tensors_in(output), *written_by(operator, arguments))}
    results = list(by_id.values())
    if name.endswith(_FIRST_RESULT_ONLY):
        return results[:1]
    return results


def _apply_in_high_precision(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Fix mode for a `Function`. Its results take the dtype of its first float argument.

    The casts happen under autograd, so that its backward is computed in high precision too.
    """
    first_float = next((tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()), None)
    if first_float is None:
        return run(*args, **kwargs)
    precision = torch.float32 if first_float.device.type in WITHOUT_FLOAT64 else torch.float64

    args, kwargs = _cast_floats((args, kwargs), precision)
    with ShadowPrecision(precision) as shadow_precision:
        output = run(*args, **kwargs)
    cast_output = _cast_floats(output, first_float.dtype)
    with compat.unobserved():
        for cast_result, result in zip(tensors_in(cast_output), tensors_in(output), strict=True):
            precise = shadow_precision.result(result)
            if precise is not result:
                cast_result.data = precise.to(cast_result.dtype)
    return cast_output


def _cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, cast, tree)
