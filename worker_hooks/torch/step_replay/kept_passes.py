"""Keeps what it takes to run each forward pass of the open step again: its arguments, random state and autocast."""

import contextlib
import functools
import random
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from probe.worker_hooks.calls import Call, Use
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.reader import TorchReader, local_part
from probe.worker_hooks.torch.step_replay.kept_arguments import CannotReplayError, KeptArguments
from probe.worker_hooks.torch.step_replay.line_tracer import LineTracer
from probe.worker_hooks.torch.step_replay.rng_trackers import TrackedState, tracked_states
from probe.worker_hooks.torch.step_replay.saved_activations import SavedSlot
from probe.worker_hooks.torch.step_replay.stage_inputs import stage_inputs

MAX_PASSES = 256
MAX_HOST_BYTES = 64_000_000
MAX_SHARE_OF_DEVICE = 0.005
# The gradients of a model's outputs may take this share of that.
MAX_SHARE_OF_GRADIENTS = 0.25
AUTOCAST_DEVICES = ("cpu", "cuda", "npu")

# The number of an autograd node, and which of its outputs.
Edge = tuple[int, int]


class RandomState(NamedTuple):
    """Of all global generators."""

    by_generator: dict[str, Any]
    python: Any
    numpy: Any
    tracked: list[TrackedState]

    @classmethod
    def around(cls, by_generator: dict[str, Any]) -> "RandomState":
        """With the present state of Python's, numpy's and those of libraries."""
        return cls(by_generator, random.getstate(), np.random.get_state(legacy=False), tracked_states())

    def restore(self) -> None:
        for name, state in self.by_generator.items():
            generator = torch if name == "torch" else getattr(torch, name)
            generator.set_rng_state(state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for tracked in self.tracked:
            tracked.restore()


@dataclass(eq=False)
class KeptPass:
    """One call of a whole model."""

    call: Call
    # As the job has called it, with any wrappers.
    module: weakref.ref[nn.Module]
    is_training: bool
    is_grad_enabled: bool
    # By the type of device.
    autocast: dict[str, torch.dtype]
    caches_casts: bool
    random_state: RandomState
    # Or why they are not kept.
    arguments: KeptArguments | str
    # The autograd nodes that it made, which each thread numbers by itself, and the `seq`s of its rows.
    thread: int
    nodes: range
    seqs: range
    num_bytes: int = 0
    stage_inputs: KeptArguments | None = None
    has_backward: bool = False
    has_outlived_a_step: bool = False
    # The id and the version of a weight, by which a later change to the model may show.
    weight_version: tuple[int, int] | None = None
    # The slot of each output, by its edge. And those of them that loss code uses, if that is known.
    slots: dict[Edge, str] = field(default_factory=dict)
    used_slots: set[str] = field(default_factory=set)
    # Of its outputs, by slot. None for one that was too large to keep.
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)
    # Whether each tensor that its compiled graphs saved held a NaN. Only if its output was known at once to hold one.
    broken_saved: dict[SavedSlot, bool] = field(default_factory=dict)


class _Missed(threading.local):
    """Where this thread's last pass began that was not kept, because another thread had the steps."""

    node = 0


class KeptPasses:
    """Only those of the thread that ends the steps are kept. Past a limit, the oldest go first."""

    def __init__(
        self,
        recorder: Recorder,
        registry: TorchModuleRegistry,
        reader: TorchReader,
        lines: LineTracer,
        on_broken_output: Callable[[KeptPass, list[Any]], None],
    ) -> None:
        # By the `seq` of the call, in order.
        self.by_seq: dict[int, KeptPass] = {}
        # Some of this step's have gone for lack of room.
        self.has_evicted = False
        self._recorder = recorder
        self._registry = registry
        self._reader = reader
        self._lines = lines
        self._on_broken_output = on_broken_output
        self._max_bytes = MAX_HOST_BYTES
        self._num_bytes = 0
        self._missed = _Missed()
        self._lock = threading.RLock()

    def all(self) -> list[KeptPass]:
        """A copy, since the thread that has just handed the steps over may still add or release one."""
        return list(self.by_seq.values())

    def own_nodes(self) -> list[range]:
        """Of this thread's passes, back to one that was missed. That one's nodes must not be taken for loss code."""
        thread = threading.get_ident()
        own = [kept.nodes for kept in self.all() if kept.nodes and kept.thread == thread]
        return [nodes for nodes in own if nodes.start >= self._missed.node]

    def begin(
        self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], random_state: dict[str, Any]
    ) -> None:
        self._lines.stop()
        if not self._recorder.threads.is_stepping:
            self._missed.node = compat.sequence_number()
            return
        if not self._is_plain_call():
            return
        arguments = self._keep_arguments(module, args, kwargs)
        autocast = {
            device: torch.get_autocast_dtype(device)
            for device in AUTOCAST_DEVICES
            if device == "cpu" or device in random_state
            if torch.is_autocast_enabled(device)
        }
        kept = KeptPass(
            call=call,
            module=weakref.ref(module),
            is_training=module.training,
            is_grad_enabled=torch.is_grad_enabled(),
            autocast=autocast,
            caches_casts=torch.is_autocast_cache_enabled(),
            random_state=RandomState.around(random_state),
            arguments=arguments,
            thread=threading.get_ident(),
            nodes=range(compat.sequence_number(), sys.maxsize),
            seqs=range(call.seq, sys.maxsize),
        )
        with self._lock:
            self.by_seq[call.seq] = kept
            if isinstance(arguments, KeptArguments):
                self._add_bytes(kept, sum(tensor.num_bytes for tensor in arguments.tensors))
                self._keep_stage_inputs(kept, module)
            self._evict()

    def end(self, call: Call, output: Any, *, has_returned: bool) -> None:
        kept = self.by_seq.get(call.seq)
        if kept is None:
            return
        if not has_returned:
            self.release([kept])
            return
        kept.nodes = range(kept.nodes.start, compat.sequence_number())
        kept.seqs = range(call.seq, self._recorder.journal.next_seq())
        kept.weight_version = weight_version(kept.module())
        if not kept.nodes:
            return
        outputs, _ = self._recorder.pytree.value(output)
        for slot, tensor in outputs:
            # Autograd refuses to rebase some views, which the job may never use.
            with contextlib.suppress(RuntimeError):
                if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                    kept.slots[tensor.grad_fn._sequence_nr(), tensor.output_nr] = slot
        if self._recorder.triggers.has_broken_output(call.seq):
            self._on_broken_output(kept, [tensor for _, tensor in outputs])
        self._lines.start()

    def note_used(self, edges: set[Edge]) -> None:
        """A backward pass is about to enter the models by these. Other outputs get their gradients from inside."""
        for kept in self.all():
            for edge in edges & kept.slots.keys():
                kept.used_slots.add(kept.slots[edge])
                kept.has_backward = True

    def note_gradient(self, uses: list[Use], gradient: torch.Tensor) -> None:
        """A backward pass has reached a tensor, which may be the output of a model."""
        for call, role, slot in uses:
            kept = self.by_seq.get(call.seq)
            if kept is None or role != "grad_output" or (kept.used_slots and slot not in kept.used_slots):
                continue
            with self._lock, compat.without_torch_function():
                num_bytes = local_part(gradient).nbytes if gradient.layout == torch.strided else self._max_bytes
                has_room = self._num_bytes + num_bytes <= MAX_SHARE_OF_GRADIENTS * self._max_bytes
                # Only the first backward pass through it is replayed in full.
                if has_room and not gradient.requires_grad and slot not in kept.gradients:
                    kept.gradients[slot] = gradient
                    self._add_bytes(kept, num_bytes)
                else:
                    kept.gradients[slot] = None
                kept.has_backward = True

    def release(self, passes: list[KeptPass]) -> None:
        with self._lock:
            for kept in passes:
                if self.by_seq.pop(kept.call.seq, None) is not None:
                    self._num_bytes -= kept.num_bytes

    def _is_plain_call(self) -> bool:
        if compat.is_being_traced() or compat.functorch_level() is not None:
            return False
        return not (compat.is_cuda_initialized() and compat.is_capturing_cuda_graph())

    def _keep_arguments(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KeptArguments | str:
        forward = vars(self._registry.wrapped(module) or module).get("forward")
        # For the time of one call, to run `training_step` under DDP.
        if (getattr(forward, "__module__", None) or "").partition(".")[0].endswith("lightning"):
            return "Lightning has replaced the model's forward method"
        try:
            with compat.unobserved():
                arguments = KeptArguments(args, kwargs, self._reader)
        except CannotReplayError as reason:
            return str(reason)
        if arguments.tensors:
            self._max_bytes = _max_bytes_on(arguments.tensors[0].values.device)
        if sum(tensor.num_bytes for tensor in arguments.tensors) > self._max_bytes:
            return f"its inputs take more than {self._max_bytes / 1e6:,.0f} MB"
        return arguments

    def _keep_stage_inputs(self, kept: KeptPass, module: nn.Module) -> None:
        """By the time of a replay, the model holds those of the last microbatch."""
        inputs = stage_inputs(module)
        if not inputs:
            return
        arguments = self._keep_arguments(module, tuple(inputs), {})
        if isinstance(arguments, str):
            kept.arguments = arguments
            return
        kept.stage_inputs = arguments
        self._add_bytes(kept, sum(tensor.num_bytes for tensor in arguments.tensors))

    def _add_bytes(self, kept: KeptPass, num_bytes: int) -> None:
        kept.num_bytes += num_bytes
        self._num_bytes += num_bytes

    def _evict(self) -> None:
        """An evaluation must not push out the passes that are trained on."""
        while len(self.by_seq) > MAX_PASSES or self._num_bytes > self._max_bytes:
            passes = self.by_seq.values()
            oldest = next((kept for kept in passes if not kept.is_grad_enabled), None) or next(iter(passes))
            self.has_evicted |= oldest.is_grad_enabled
            self.release([oldest])


def weight_version(module: nn.Module | None) -> tuple[int, int] | None:
    weight = None if module is None else next(nn.Module.parameters(module), None)
    if weight is None or nn.parameter.is_lazy(weight) or weight.is_inference():
        return None
    return id(weight), weight._version


@functools.cache
def _max_bytes_on(device: torch.device) -> int:
    if device.type not in ("cuda", "npu"):
        return MAX_HOST_BYTES
    get_properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    if get_properties is None:
        return MAX_HOST_BYTES
    return int(MAX_SHARE_OF_DEVICE * get_properties(device).total_memory)
