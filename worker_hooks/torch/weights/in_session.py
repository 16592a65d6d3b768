"""Shows the weight watch what a recorded process does with its models."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from probe.storage import processes
from probe.storage.weights.writer import WeightLog
from probe.worker_hooks.capture.declared_shards import split_of
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.framework import RankInfo, Split
from probe.worker_hooks.output.holder import HolderDescription
from probe.worker_hooks.patches import Patches, live_instances
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers.observer import Backward, Update
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.weights.calls import NUM_CHECKS_ALONE, NUM_CHECKS_BESIDE_TRAINER, CallPattern
from probe.worker_hooks.torch.weights.models import Copy, Trained
from probe.worker_hooks.torch.weights.watch import WeightWatch, new_model

# Some jobs make a new model for each evaluation.
MAX_COPIES = 32


class SessionWeights:
    """A model counts as a copy from its first call without gradients, until it gets some."""

    def __init__(
        self,
        recorder: Recorder,
        registry: TorchModuleRegistry,
        reader: TorchReader,
        log: WeightLog,
        holder: HolderDescription,
    ) -> None:
        self.watch = WeightWatch(log, reader, holder, recorder.diagnostics.warn, self._declared_splits)
        self._recorder = recorder
        self._registry = registry
        self._log = log
        self._holder = holder
        # None for one that is not followed.
        self._models: weakref.WeakKeyDictionary[ModuleEntry, Trained | Copy | None] = weakref.WeakKeyDictionary()
        self._num_copies = 0
        self._inputs: SlotTensors = []

    def install(self, patches: Patches) -> None:
        recorder = self._recorder
        for event in ("before_model", "after_model", "before_backward", "before_update", "after_update", "on_gap"):
            recorder.loop.subscribe(event, getattr(self, event))
        recorder.loop.subscribe("on_receive", self.watch.on_receive)
        recorder.poller.add(self.watch.poll)
        self.watch.install(patches, self._may_read)

    def before_model(self, entry: ModuleEntry, inputs: SlotTensors) -> None:
        model = entry.model or entry
        if model not in self._models and not self._may_be_trained(model):
            self._models[model] = self._new_copy(model)
        state = self._models.get(model)
        if isinstance(state, Copy):
            self._inputs = inputs
            self.watch.before_call(state, self._recorder.clock.step)

    def after_model(self, entry: ModuleEntry, output: Any, random_state: dict[str, Any]) -> None:
        inputs, self._inputs = self._inputs, []
        state = self._models.get(entry.model or entry)
        if isinstance(state, Copy):
            self.watch.after_call(state, entry.site.name, inputs, output, self._recorder.clock.step)

    def before_backward(self, backward: Backward) -> None:
        for trained in self._trained(backward.models):
            trained.has_gradients = True

    def before_update(self, update: Update) -> None:
        self.watch.before_update(filter(self._is_first_update, self._updated_by(update)))

    def after_update(self, update: Update) -> None:
        if update.is_skipped:
            return
        next_step = self._recorder.clock.step + 1
        for trained in self._updated_by(update):
            num_updates = max(1, next_step - trained.step) if trained.has_gap else int(self._is_first_update(trained))
            trained.has_gradients = trained.has_gap = False
            self.watch.after_update(trained, num_updates, next_step)

    def on_gap(self) -> None:
        """Updates may go unseen, and then the weights are no longer those of the present number."""
        for trained in self.watch.trained:
            trained.has_gap = trained.is_logged = True

    def _is_first_update(self, trained: Trained) -> bool:
        """Several optimizers, or several calls of one, may make one update together."""
        return trained.has_gradients or self._recorder.clock.step >= trained.step

    def _may_read(self) -> bool:
        """Any other thread could meet an update that is half made."""
        recorder = self._recorder
        return recorder.policy.is_active and recorder.threads.is_stepping and not recorder.context.is_isolated

    def _updated_by(self, update: Update) -> list[Trained]:
        """An optimizer of flat master weights names no model."""
        if update.models:
            return self._trained(update.models)
        return [trained for trained in self.watch.trained if trained.has_gradients]

    def _trained(self, models: list[ModuleEntry]) -> list[Trained]:
        found = []
        for model in models:
            state = self._models.get(model)
            if not isinstance(state, Trained) and (module := self._outermost(model)):
                step = self._recorder.clock.step
                state = new_model(Trained, model.site.name, module, step=step, made_ns=processes.start_time_ns())
                state.is_replica = self._is_ddp_replica(model)
                self._models[model] = state
                self._holder.is_trainer = True
                self._log.world_size = (self._recorder.find_rank() or RankInfo(0, 1)).world_size
                self.watch.add(state)
            if isinstance(state, Trained):
                found.append(state)
        return found

    def _new_copy(self, model: ModuleEntry) -> Copy | None:
        module = self._outermost(model)
        self._num_copies += 1
        if module is None or self._num_copies > MAX_COPIES:
            return None
        optimizers = live_instances(torch.optim.Optimizer)
        held = {id(parameter) for optimizer in optimizers for parameter in _parameters_of(optimizer)}
        if any(id(parameter) in held for parameter in module.parameters()):
            return None
        is_alone = not optimizers and not self._recorder.clock.is_training
        calls = CallPattern(NUM_CHECKS_ALONE if is_alone else NUM_CHECKS_BESIDE_TRAINER)
        copy: Copy = new_model(Copy, model.site.name, module, calls=calls)
        self.watch.add(copy, is_for_others=is_alone)
        return copy

    def _may_be_trained(self, model: ModuleEntry) -> bool:
        """A worker may leave gradients on, and then shows itself by steps without training."""
        clock = self._recorder.clock
        if not torch.is_grad_enabled() or (clock.step > self._recorder.capture.first_step and not clock.is_training):
            return False
        return any(parameter.requires_grad for _, parameter in self._registry.parameters(model))

    def _wrappers(self, model: ModuleEntry) -> list[nn.Module]:
        """With the model itself."""
        modules = [member.module() for member in list(model.members.values()) if member.site is model.site]
        return [module for module in modules if module is not None]

    def _outermost(self, model: ModuleEntry) -> nn.Module | None:
        """Of the wrappers only FSDP1's matters, which knows the shards. Any other may be dropped before the model."""
        return next((module for module in self._wrappers(model) if vars(module).get("_handle")), model.module())

    def _is_ddp_replica(self, model: ModuleEntry) -> bool:
        wrappers = [module for module in self._wrappers(model) if isinstance(module, DistributedDataParallel)]
        return any(dist.get_rank(wrapper.process_group) > 0 for wrapper in wrappers)

    def _declared_splits(self, model: str) -> functools.partial[Split | None]:
        return functools.partial(self._declared_split, model)

    def _declared_split(self, model: str, name: str) -> Split | None:
        if not self._recorder.capture.shards:
            return None
        full_name = f"{model}.{name}"
        site = self._recorder.policy.sites.get("parameter", full_name, full_name.rpartition(".")[0])
        if not site.shards or "parameter" not in site.shards:
            return None
        rank_info = self._recorder.find_rank() or RankInfo(0, 1)
        return split_of(site.shards["parameter"], rank_info.rank, rank_info.world_size)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]
