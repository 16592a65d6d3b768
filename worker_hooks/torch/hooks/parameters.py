"""Records the gradients of parameters, and which parameters DDP keeps equal."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from probe.storage import events
from probe.worker_hooks.calls import BACKWARD, OPTIMIZER, Call, Site
from probe.worker_hooks.capture.module_registry import Named
from probe.worker_hooks.capture.parameters import Parameter, Parameters
from probe.worker_hooks.coverage import UPDATE_SIGNALS
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.device_reader import DeviceReader
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry


def gradient_of(parameter: Any) -> Any:
    """Megatron accumulates into `main_grad`, and leaves `grad` empty or stale."""
    main = parameter.__dict__.get("main_grad")
    return main if main is not None else parameter.grad if parameter.is_leaf else None


class TorchParameters(Parameters):
    _names: TorchModuleRegistry

    def __init__(self, recorder: Recorder, names: TorchModuleRegistry, devices: DeviceReader) -> None:
        super().__init__(recorder, names)
        if not recorder.policy.needs_values:  # a value that is needed at once can't wait for a shared launch
            self.sharing_launches = devices.sharing_launches
        self._hooked: dict[int, tuple[int, Any]] = {}
        self._declared: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def before_forward(self, named: Named) -> None:
        self.declare_replicas()
        super().before_forward(named)

    def before_backward(self) -> None:
        """Gradients before their reduction. In a lone process they are the ones that get applied."""
        if not dist.is_initialized():
            return
        if not (self._recorder.policy.is_active and self._recorder.policy.wants_backward):
            self._recorder.coverage.miss(("gradients",))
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

    def record_gradients(self, call: Call, role: str, parameters: Iterable[Parameter]) -> None:
        put = self._recorder.writer.put
        with self.sharing_launches():
            for site, parameter in parameters:
                if site.is_selected and (gradient := gradient_of(parameter)) is not None:
                    put(call, role, "", gradient, site)

    def record_update_by_hand(self) -> None:
        self.declare_replicas()
        if self._recorder.policy.is_active:
            call = self._begin("update by hand", OPTIMIZER, kind="update")
            parameters = list(self._names.parameters())
            self.record_gradients(call, "grad", parameters)
            self.record_results(call, parameters)
            self.record(call, "buffer", self._names.buffers())
        else:
            self._recorder.coverage.miss(UPDATE_SIGNALS)

    def declare_replicas(self) -> None:
        for wrapper in self._names.data_parallel_wrappers:
            if wrapper not in self._declared and "reducer" in vars(wrapper):
                self._declared.add(wrapper)
                self._declare(wrapper)

    def _declare(self, ddp: Any) -> None:
        members = compat.group_members(ddp.process_group)
        inner, sites = self._names.wrapped(ddp), {id(parameter): site for site, parameter in self._names.parameters()}
        assert inner is not None
        # Post-local SGD lets the replicas drift on purpose.
        drifts = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
        equal: list[str] = []
        local: list[str] = []
        for key, parameter in inner.named_parameters():
            if id(parameter) in sites:
                (local if drifts or key in ddp.parameters_to_ignore else equal).append(sites[id(parameter)].name)
        self._recorder.journal.event(events.ReplicaDeclaration(tuple(members), tuple(equal), tuple(local)))


@compat.never_compiled
def _after_accumulation(recorder: Recorder, site: Site, parameter: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if not recorder.policy.is_active:
        recorder.coverage.miss(("gradients",))
        return
    try:
        if (gradient := parameter.grad) is not None:
            recorder.writer.put(Call(-1, site, BACKWARD, recorder.clock.microbatch, 0), "local_grad", "", gradient)
    except Exception as error:
        recorder.diagnostics.fail("gradients before their reduction", error, ("gradients",))
