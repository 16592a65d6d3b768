"""Records parameters, their gradients and the buffers, and which of them DDP keeps equal."""

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..recorder import BACKWARD, FORWARD, OPTIMIZER, Call, Recorder, Site
from . import private
from .device import DeviceReader
from .names import Named, Names, wrapped

Parameter = tuple[Site, Any]


def gradient_of(parameter: Any) -> Any:
    """Megatron accumulates into `main_grad`, and leaves `grad` empty or stale."""
    main = parameter.__dict__.get("main_grad")
    return main if main is not None else parameter.grad if parameter.is_leaf else None


class Parameters:
    def __init__(self, recorder: Recorder, names: Names, devices: DeviceReader) -> None:
        self._recorder, self._names = recorder, names
        # A value that is needed at once can't wait for a shared launch.
        self.sharing_launches = contextlib.nullcontext if recorder.keeper.needs_values else devices.sharing_launches
        self._hooked: dict[int, tuple[int, Any]] = {}
        self._introduced: weakref.WeakSet[Named] = weakref.WeakSet()
        self._declared: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def before_forward(self, named: Named) -> None:
        """Record a model as it is first met: it may never be updated."""
        model = named.model or named
        self.declare_replicas()
        if model not in self._introduced and self._recorder.is_active:
            self._introduced.add(model)
            call = self._begin("first sight", FORWARD)
            self.record(call, "initial", self._names.parameters(model))
            self.record(call, "buffer", self._names.buffers(model))

    def before_backward(self) -> None:
        """Gradients before their reduction. In a lone process they are the ones that get applied."""
        if not (self._recorder.is_active and self._recorder.wants_backward and dist.is_initialized()):
            return
        for site, parameter in self._names.parameters():
            known = self._hooked.get(site.number)
            is_hooked = known and known[0] == id(parameter) and known[1].hooks_dict_ref() is not None
            if not is_hooked and site.is_selected and parameter.requires_grad and parameter.is_leaf:
                if known:
                    known[1].remove()
                hook = torch.utils.hooks.unserializable_hook(
                    functools.partial(_after_accumulation, self._recorder, site)
                )
                self._hooked[site.number] = (id(parameter), parameter.register_post_accumulate_grad_hook(hook))

    def remove_hooks(self) -> None:
        while self._hooked:
            self._hooked.popitem()[1][1].remove()

    def record(self, call: Call, role: str, parameters: Iterable[Parameter]) -> bool:
        """Returns whether all were finite."""
        put = self._recorder.put
        with self.sharing_launches():
            return False not in [put(call, role, "", tensor, site) for site, tensor in parameters if site.is_selected]

    def record_gradients(self, call: Call, role: str, parameters: Iterable[Parameter]) -> None:
        put = self._recorder.put
        with self.sharing_launches():
            for site, parameter in parameters:
                if site.is_selected and (gradient := gradient_of(parameter)) is not None:
                    put(call, role, "", gradient, site)

    def record_results(self, call: Call, parameters: Iterable[Parameter]) -> None:
        if not self.record(call, "updated", parameters):
            self._recorder.keeper.save_batches()

    def record_update_by_hand(self) -> None:
        self.declare_replicas()
        if self._recorder.is_active:
            call = self._begin("update by hand", OPTIMIZER, kind="update")
            parameters = list(self._names.parameters())
            self.record_gradients(call, "grad", parameters)
            self.record_results(call, parameters)
            self.record(call, "buffer", self._names.buffers())

    def declare_replicas(self) -> None:
        for wrapper in self._names.data_parallel_wrappers:
            if wrapper not in self._declared and "reducer" in vars(wrapper):
                self._declared.add(wrapper)
                self._declare(wrapper)

    def _declare(self, ddp: Any) -> None:
        members = private.group_members(ddp.process_group)
        inner, sites = wrapped(ddp), {id(parameter): site for site, parameter in self._names.parameters()}
        assert inner is not None
        # Post-local SGD lets the replicas drift on purpose.
        drifts = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
        equal: list[str] = []
        local: list[str] = []
        for key, parameter in inner.named_parameters():
            if id(parameter) in sites:
                (local if drifts or key in ddp.parameters_to_ignore else equal).append(sites[id(parameter)].name)
        self._recorder.journal.event("replicas", members=members, equal=equal, local=local)

    def _begin(self, name: str, phase: int, kind: str = "sweep") -> Call:
        recorder = self._recorder
        return recorder.begin(recorder.site(kind, name), phase, recorder.microbatch, 0)


@private.never_compiled
def _after_accumulation(recorder: Recorder, site: Site, parameter: Any) -> None:
    if not recorder.is_active or torch.compiler.is_compiling():
        return
    try:
        if (gradient := parameter.grad) is not None:
            recorder.put(Call(-1, site, BACKWARD, recorder.microbatch, 0), "local_grad", "", gradient)
    except Exception as error:
        recorder.fail("gradients before their reduction", error)
