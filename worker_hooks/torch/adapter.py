"""Puts the PyTorch hooks in place, and takes them all away again."""

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

from probe.storage.weights.writer import WeightLog
from probe.worker_hooks import kernels
from probe.worker_hooks.adapter import Guard
from probe.worker_hooks.framework import RankInfo, TensorMeta
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.output.holder import HolderDescription
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.signal_handlers import DeferredHandler
from probe.worker_hooks.torch import compat, distributed
from probe.worker_hooks.torch.ascend import Ascend
from probe.worker_hooks.torch.device.device_writer import DeviceWriter
from probe.worker_hooks.torch.device.watch import DeviceWatch
from probe.worker_hooks.torch.hooks import monitors
from probe.worker_hooks.torch.hooks.checkpoints import guard_checkpoints
from probe.worker_hooks.torch.hooks.clipping import watch_clipping
from probe.worker_hooks.torch.hooks.collectives import Collectives
from probe.worker_hooks.torch.hooks.compiled_autograd import CompiledAutograd
from probe.worker_hooks.torch.hooks.cuda_graphs import watch_graphs
from probe.worker_hooks.torch.hooks.deepspeed import Engines
from probe.worker_hooks.torch.hooks.discards import watch_discards
from probe.worker_hooks.torch.hooks.gradients import Gradients
from probe.worker_hooks.torch.hooks.megatron import Megatron
from probe.worker_hooks.torch.hooks.mode_switch import ModeSwitch
from probe.worker_hooks.torch.hooks.modules import TorchModules
from probe.worker_hooks.torch.hooks.open_calls import OpenCalls
from probe.worker_hooks.torch.hooks.operators import Operators, Runner
from probe.worker_hooks.torch.hooks.optimizers import Optimizers
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.hooks.process_groups import watch_new_groups
from probe.worker_hooks.torch.hooks.training import Training
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.observers import install as observers
from probe.worker_hooks.torch.reader import PLAIN_TYPES, TorchReader, dtype_name
from probe.worker_hooks.torch.replay.self_check import SelfCheckHooks
from probe.worker_hooks.torch.step_replay.replayer import Replayer
from probe.worker_hooks.torch.weights.in_session import SessionWeights

compat.transparent(DeferredHandler.__call__)
compat.never_compiled(DeferredHandler.must_wait)


class Adapter:
    """The `worker_hooks.adapter.Adapter` of PyTorch."""

    def __init__(self) -> None:
        self.reader = TorchReader()
        self.versions: dict[str, str] = {}
        for name in ("torch", "torch_npu"):
            if name in sys.modules:
                self.versions[name] = str(sys.modules[name].__version__)
        folder = os.path.dirname(torch.__file__)
        self.folders = (folder + os.sep, f"{folder}_npu{os.sep}")
        self._patches = Patches()
        self._weights: SessionWeights | None = None

    def install(self, recorder: Recorder) -> None:
        """Build the hooks, and put them in place."""
        self._recorder = recorder
        capture = recorder.capture
        patches = self._patches
        devices = self.reader.devices

        registry = TorchModuleRegistry(recorder)
        open_calls = OpenCalls(recorder)
        replayer = Replayer(recorder, registry, self.reader)
        gradients = Gradients(recorder, replayer.passes.note_gradient if recorder.policy.replays else None)
        parameters = TorchParameters(recorder, registry, devices)
        optimizers = Optimizers(recorder, registry, parameters, replayer)
        self._compiled_autograd = CompiledAutograd(recorder, gradients, parameters)
        self._training = Training(
            recorder, registry, parameters, optimizers, open_calls, self._compiled_autograd, replayer
        )
        modules = TorchModules(recorder, registry, gradients, self._training, open_calls)
        self.modules = modules
        self._registry = registry
        self._connect_reader(recorder, open_calls)

        device_watch = DeviceWatch(recorder)
        recorder.clock.on_step_begin(device_watch.look)
        patches.on_undo(functools.partial(device_watch.look, is_urgent=True))
        patches.on_undo(gradients.remove_hooks)
        patches.on_undo(parameters.remove_hooks)
        open_calls.install(patches)
        collectives = Collectives(recorder, devices, open_calls)
        collectives.install(patches)
        watch_new_groups(recorder, patches)
        optimizers.install(patches)
        watch_clipping(recorder, patches)
        self._training.install(patches)
        Engines(recorder, registry, parameters, optimizers, patches).install()
        Megatron(recorder, registry, parameters, optimizers, self._training).install(patches)
        modules.install(patches)
        watch_discards(recorder, parameters, optimizers, replayer, patches)
        observers.install(recorder, registry, parameters, patches)
        if recorder.policy.replays:
            replayer.wrapper_code = modules.wrapper_code
            modules.show_passes_to(replayer.passes)
            patches.on_undo(replayer.close)
        watch_graphs(torch.cuda.graphs.CUDAGraph, recorder, devices, patches)
        ascend = Ascend(recorder, self.reader, optimizers, collectives)
        when_imported("torch_npu", lambda torch_npu: ascend.install(torch_npu, patches), patches)
        if capture.monitors:
            monitors.install(recorder, self.reader, registry, modules, patches)
        if capture.level == "op" or capture.task == "kernel":
            self._install_operators(recorder, modules, open_calls, ascend)

    def _connect_reader(self, recorder: Recorder, open_calls: OpenCalls) -> None:
        """The reader is older than the recorder, which is built with it."""
        self.reader.journal_placements(recorder.journal.row)
        recorder.wait_for_late_records(self.reader.devices)
        self.reader.devices.deliver_to(recorder.writer.append_late)
        if not recorder.capture.crc32 and recorder.policy.reads_values:
            # Each hands the tensors that it can't take to the one before.
            self._use_device_writer(recorder)
            self._use_native_writer(recorder)
        self.reader.watch_collectives(open_calls.is_in_flight)

    def _install_operators(
        self, recorder: Recorder, modules: TorchModules, open_calls: OpenCalls, ascend: Ascend
    ) -> None:
        if not compat.COMPILES_UNDER_MODES:
            problem = 'with this torch, torch.compile and torch.cond fail or run eagerly at level "op"'
            recorder.diagnostics.tell("operators", f'{problem}. If the job uses them, take level "module" or torch 2.9')
        runner: Runner | None = None
        if recorder.capture.task == "kernel":
            runner = ascend.run_operator
        elif recorder.capture.task == "self_check":
            checks = SelfCheckHooks(recorder, self.reader, modules)
            checks.install(self._patches)
            runner = checks.run_operator
        mode = Operators(recorder, modules, open_calls, runner)
        switch = ModeSwitch(recorder, mode, is_always_needed=runner is not None)
        switch.install(self._patches)
        self._compiled_autograd.also_suspend(switch)

    def _use_device_writer(self, recorder: Recorder) -> None:
        if not recorder.policy.needs_values:
            device_writer = DeviceWriter(recorder.writer, recorder.journal, self.reader)
            recorder.writer.use_fast_path(device_writer.put, device_writer.put_shared)

    def _use_native_writer(self, recorder: Recorder) -> None:
        """For plain CPU tensors, which C code reaches through DLPack."""
        exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        if exchange_api is None or not self.reader.reads_cpu_in_place:
            return
        journal = recorder.journal

        def meta_number(tensor: torch.Tensor) -> int:
            return journal.layouts[TensorMeta(dtype_name(tensor.dtype), tuple(tensor.shape), "cpu")]

        writers = kernels.bind_writers(
            exchange_api,
            PLAIN_TYPES,
            compat.has_function_modes,
            journal.records,
            journal.next_seq,
            journal.ports,
            journal.layouts.aliases,
            meta_number,
            recorder.writer.put,
            recorder.writer.put_shared,
        )
        if writers is not None:
            recorder.writer.use_fast_path(*writers)

    def log_weights(self, log: WeightLog, holder: HolderDescription) -> None:
        self._weights = SessionWeights(self._recorder, self._registry, self.reader, log, holder)
        self._weights.install(self._patches)

    def log_probs(self, trainer: Any, rollout: Any, mask: Any, source: str | None) -> None:
        if self._weights is not None:
            self._weights.watch.log_probs(trainer, rollout, mask, source)

    def guard_checkpoints(self, guard: Guard) -> None:
        guard_checkpoints(guard, self._patches)

    def finish(self) -> None:
        self._training.finish()

    def uninstall(self) -> None:
        self._patches.undo()

    def rank_info(self) -> RankInfo | None:
        return distributed.rank_info()

    def agree_on(self, proposal: str) -> str | None:
        return distributed.agree_on(proposal)

    @compat.hidden_from_modes
    def user_step(self) -> None:
        self._training.user_step()

    @compat.hidden_from_modes
    def log(self, scalars: Mapping[str, Any]) -> None:
        if not compat.is_being_traced() and not compat.tracing_state():
            self._recorder.scalars.log(scalars)
