"""Records the gradients of parameters, and which parameters DDP keeps equal."""

import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from probe.storage import events
from probe.worker_hooks.calls import BACKWARD, OPTIMIZER, Call, Site
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.parameters import Parameter, Parameters
from probe.worker_hooks.coverage import UPDATE_SIGNALS
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat, zero3
from probe.worker_hooks.torch.device.device_reader import DeviceReader
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry


def gradient_of(parameter: Any) -> Any:
    """Megatron accumulates into `main_grad`, and leaves `grad` empty or stale."""
    main_grad = parameter.__dict__.get("main_grad")
    if main_grad is not None:
        return main_grad
    if parameter.is_leaf:
        return parameter.grad
    return None


class _GradientHook(NamedTuple):
    parameter_id: int
    handle: Any


class TorchParameters(Parameters):
    """Records parameters, buffers, and gradients both before and after their reduction."""

    _registry: TorchModuleRegistry

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, devices: DeviceReader) -> None:
        super().__init__(recorder, registry)
        if not recorder.policy.needs_values:  # a value that is needed at once can't wait for a shared launch
            self.sharing_launches = devices.sharing_launches
        # By the number of the parameter's site.
        self._hooks: dict[int, _GradientHook] = {}
        self.partitions = zero3.Partitions(registry, recorder.policy.sites)
        # The modules whose weights a library writes from master weights, and the last step that has read those.
        self._with_master_weights: list[weakref.ref[torch.nn.Module]] = []
        self._copies_read_at: int | None = None

    def note_master_weights(self, module: torch.nn.Module) -> None:
        """Its weights are read before a step's first update, since a rank may hold a mix of old and new ones later."""
        self._with_master_weights = [*(known for known in self._with_master_weights if known()), weakref.ref(module)]

    def record_copies_of_masters(self, call: Call, held: Iterable[Parameter] = ()) -> list[Parameter]:
        """Once a step, as its forward passes have used them. Returns them. `held` are an optimizer's own."""
        step = self._recorder.clock.step
        if not self._with_master_weights or self._copies_read_at == step or not self._recorder.threads.is_stepping:
            return []
        self._copies_read_at = step
        held_ids = {id(parameter) for _, parameter in held}
        copies = [pair for pair in self._copies_of_masters() if id(pair[1]) not in held_ids]
        self.record(call, "parameter", copies)
        if not self.takes_turns:
            self.record_gradients(call, "model_grad", copies)
        return copies

    def _copies_of_masters(self) -> Iterator[Parameter]:
        for reference in self._with_master_weights:
            entry = self._registry.known.get(id(reference()))
            if entry is None or not self._registry.is_trained_only_here(entry):
                continue
            inside = f"{entry.site.name}."
            for site, parameter in self._registry.parameters(entry.model or entry):
                if parameter.requires_grad and site.name.startswith(inside):
                    yield site, parameter

    def record(self, call: Call, role: str, parameters: Iterable[Parameter]) -> bool:
        if "deepspeed" in sys.modules:
            parameters = self._split(zero3.at_rest(parameters))
        return super().record(call, role, parameters)

    def _split(self, parameters: Iterable[Parameter]) -> Iterator[Parameter]:
        for site, parameter in parameters:
            yield from self.partitions.split(site, parameter, parameter)

    def record_companion(self, call: Call, role: str, slot: str, owner: Parameter, tensor: Any) -> None:
        """Record a tensor that belongs to a parameter: its gradient, or a part of its optimizer's state."""
        put = self._recorder.writer.put
        for site, part in self.partitions.split(*owner, tensor):
            if site.is_selected:
                put(call, role, slot, part, site)

    def before_forward(self, entry: ModuleEntry) -> None:
        self.declare_replicas()
        super().before_forward(entry)

    def before_backward(self) -> None:
        """Hook the gradients before their reduction. In a lone process they are the ones that get applied."""
        if not dist.is_initialized():
            return
        policy = self._recorder.policy
        if not (policy.is_active and policy.wants_backward) or compat.compiles_backward():
            self._recorder.coverage.miss(("gradients",))
            return
        if policy.is_cheap_tier:
            self.remove_hooks()
            return
        for site, parameter in self._registry.parameters():
            hook = self._hooks.get(site.number)
            if hook and hook.parameter_id == id(parameter) and hook.handle.hooks_dict_ref() is not None:
                continue
            if site.is_selected and parameter.requires_grad and parameter.is_leaf:
                if hook:  # of a parameter that has been replaced
                    hook.handle.remove()
                self._add_hook(site, parameter)

    def _add_hook(self, site: Site, parameter: Any) -> None:
        record = functools.partial(_after_accumulation, self._recorder, site)
        handle = parameter.register_post_accumulate_grad_hook(torch.utils.hooks.unserializable_hook(record))
        self._hooks[site.number] = _GradientHook(id(parameter), handle)

    def remove_hooks(self) -> None:
        while self._hooks:
            _, hook = self._hooks.popitem()
            hook.handle.remove()

    def record_gradients(self, call: Call, role: str, parameters: Iterable[Parameter]) -> None:
        with self.sharing_launches():
            for site, parameter in parameters:
                gradient = gradient_of(parameter)
                if gradient is not None:
                    self.record_companion(call, role, "", (site, parameter), gradient)

    def trained_only_here(self) -> Iterator[Parameter]:
        """The parameters whose gradients no other thread can free while this one reads them."""
        models = list(filter(self._registry.is_trained_only_here, self._registry.models))
        if models:
            yield from self._registry.parameters(*models)

    def record_manual_update(self) -> None:
        """Record the results of an update that was made without an optimizer."""
        self.declare_replicas()
        if self._recorder.policy.is_active:
            call = self._begin("update by hand", OPTIMIZER, kind="update")
            parameters = list(self._registry.parameters())
            self.record_gradients(call, "grad", self.trained_only_here())
            self.record_results(call, parameters)
            self.record_buffers(call)
        else:
            self._recorder.coverage.miss(UPDATE_SIGNALS)

    def record_discarded(self) -> None:
        """Record the gradients that no update has used."""
        call = self._begin("discarded gradients", OPTIMIZER, kind="discard")
        self.record_gradients(call, "grad", self.trained_only_here())

    def record_dropped(self, gradients: Iterable[Parameter]) -> None:
        """Record the gradients that a library has thrown away, and the weights that they came from."""
        call = self._begin("discarded gradients", OPTIMIZER, kind="discard")
        self.record_copies_of_masters(call)
        super().record(call, "grad", gradients)

    def declare_replicas(self) -> None:
        """Journal, once for each DDP wrapper, the parameters that it keeps equal across ranks."""
        waiting = self._registry.new_data_parallel_wrappers
        for reference in list(waiting):
            wrapper = reference()
            if wrapper is not None and "reducer" not in vars(wrapper):  # it is still being built
                continue
            waiting[:] = [other for other in waiting if other is not reference]
            if wrapper is not None:
                self._declare(wrapper)

    def _declare(self, ddp: Any) -> None:
        members = compat.group_members(ddp.process_group)
        inner = self._registry.wrapped(ddp)
        sites = {id(parameter): site for site, parameter in self._registry.parameters(*self._registry.models)}
        assert inner is not None
        # Post-local SGD lets the replicas drift on purpose.
        drifts = any("localSGD" in getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
        equal: list[str] = []
        local: list[str] = []
        for key, parameter in inner.named_parameters():
            site = sites.get(id(parameter))
            if site is None:
                continue
            if drifts or key in ddp.parameters_to_ignore:
                local.append(site.name)
            else:
                equal.append(site.name)
        self._recorder.journal.event(events.ReplicaDeclaration(tuple(members), tuple(equal), tuple(local)))


@compat.never_compiled
def _after_accumulation(recorder: Recorder, site: Site, parameter: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if not recorder.policy.is_active:
        recorder.coverage.miss(("gradients",))
        return
    try:
        gradient = parameter.grad
        if gradient is not None:
            call = Call(-1, site, BACKWARD, recorder.clock.microbatch, 0)
            recorder.writer.put(call, "local_grad", "", gradient)
    except Exception as error:
        recorder.diagnostics.fail("gradients before their reduction", error, ("gradients",))
