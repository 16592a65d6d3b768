"""Decides when a process's weights are read, and logs them. A session feeds it, or the hooks of an inference worker."""

import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec

import torch
from torch import nn

from probe.storage.weights import entries
from probe.storage.weights.writer import WeightLog
from probe.utils import formatting
from probe.worker_hooks.capture.cheap_tier import MAX_ACTIVATION_NUMEL, numel
from probe.worker_hooks.capture.pytree import PytreeWalker
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture, is_finite
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.signal_handlers import is_interruption
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.reader import TorchReader, local_part
from probe.worker_hooks.torch.weights import log_probs
from probe.worker_hooks.torch.weights.budget import Budget
from probe.worker_hooks.torch.weights.models import Copy, Model, Trained
from probe.worker_hooks.torch.weights.pieces import DeclaredSplit, Piece, pieces_of
from probe.worker_hooks.torch.weights.snapshots import HostCopy, Outbox, Snapshot

P = ParamSpec("P")

# Between two updates. Such a pause may have been a rollout, and has more than paid for a reading.
LONG_PAUSE_IN_READINGS = 1000
NUM_VERSIONS_FOR_STILL_COPY = 8
MAX_OUTPUTS_READ = 4
NAN_EVERY_S = 1.0
COPY_FROM_DEVICE_EVERY_S = 0.25

# Takes a topic, and a message.
Warn = Callable[[str, str], object]


def _guarded(method: Callable[Concatenate["WeightWatch", P], None]) -> Callable[Concatenate["WeightWatch", P], None]:
    """The job goes on after any failure, and weights are no longer read."""

    @functools.wraps(method)
    def guarded(watch: "WeightWatch", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not watch.is_on:
            return
        try:
            with watch._lock:
                method(watch, *args, **kwargs)
        except Exception as error:
            if is_interruption(error):
                raise
            watch.is_on = False
            watch._warn("weight sync", f"weight syncs are no longer checked ({formatting.error_summary(error)})")

    return guarded


class WeightWatch:
    """A trainer's versions are read only while some copy of a model is known, in this process or in another."""

    def __init__(
        self,
        log: WeightLog,
        reader: TorchReader,
        describe_holder: Callable[[], entries.Holder],
        warn: Warn,
        declared: Callable[[str], DeclaredSplit] = lambda model: lambda name: None,
    ) -> None:
        self.is_on = True
        self.trained: list[Trained] = []
        self.copies: list[Copy] = []
        self._log = log
        self._reader = reader
        self._warn = warn
        self._declared = declared
        self._outbox = Outbox(log, describe_holder)
        self._pytree = PytreeWalker(reader)
        self._budget = Budget()
        self._lock = threading.RLock()
        self._num_loading = 0
        self._nan_at_s = self._requested_at_s = -math.inf

    def install(self, patches: Patches, may_read_trained: Callable[[], bool]) -> None:
        """Most transports begin with `state_dict` or end with `load_state_dict`. They are hints, and no more."""
        state_dict = nn.Module.state_dict
        load_state_dict = nn.Module.load_state_dict
        on_export = compat.hidden_from_modes(self._on_export)
        on_load = compat.hidden_from_modes(self._on_load)

        @functools.wraps(state_dict)
        @compat.transparent
        def exporting(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and not kwargs.get("prefix") and may_read_trained():
                on_export(module)
            return state_dict(module, *args, **kwargs)

        @functools.wraps(load_state_dict)
        @compat.transparent
        def loading(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.is_on:
                return load_state_dict(module, *args, **kwargs)
            on_load(module, 1)
            try:
                return load_state_dict(module, *args, **kwargs)
            finally:
                on_load(module, -1)

        patches.replace(nn.Module, "state_dict", exporting)
        patches.replace(nn.Module, "load_state_dict", loading)
        patches.on_undo(self._close)

    def add(self, model: Model, *, is_for_others: bool = False) -> None:
        """`is_for_others` says that this process has no optimizer, so that only another one can be the trainer."""
        with self._lock:
            self.copies = [own for own in self.copies if own.module() is not None and own.name != model.name]
            self.trained = [own for own in self.trained if own.module() is not None]
            if isinstance(model, Trained):
                self.trained.append(model)
            elif isinstance(model, Copy):
                self.copies.append(model)
            if is_for_others:
                self._outbox.release()
                self._log.announce("copy")

    @_guarded
    def before_call(self, copy: Copy, step: int | None) -> None:
        occasion = copy.calls.occasion(time.monotonic())
        if self._outbox.is_waiting:
            self.poll()
        if occasion is None or self._num_loading:
            return
        is_likely_sync = occasion == "likely sync"
        if not self._budget.allows(is_likely_sync=is_likely_sync):
            return
        for trained in self.trained:
            self._log_version(trained, is_likely_sync=is_likely_sync, is_at_update=False)
        self._log_use(copy, step)

    @_guarded
    def after_call(self, copy: Copy, where: str, inputs: Any, output: Any, step: int | None) -> None:
        """In a process that trains, the records of its steps show a NaN."""
        copy.calls.note_return(time.time_ns())
        if self.trained or not self._outbox.is_released:
            return
        for _, tensor in self._pytree.value(output)[0][:MAX_OUTPUTS_READ]:
            if not isinstance(tensor, torch.Tensor) or numel(tensor) > MAX_ACTIVATION_NUMEL:
                continue
            _, packed = self._reader.read(tensor)
            if isinstance(packed, StatsFuture):
                packed.then(functools.partial(self._log_nan, copy.name, where, step, numel(tensor), None))
                self._fetch_from_device()
            elif not is_finite(packed) and Statistics.unpack(packed).num_nan:
                self._log_nan(copy.name, where, step, numel(tensor), self._are_finite(inputs), packed)

    @_guarded
    def before_update(self, models: Iterable[Trained]) -> None:
        """A version is read as late as can be: an engine, a clamp or an average may write after the optimizer."""
        unlogged = [model for model in models if not model.is_logged]
        if unlogged and self._is_wanted(unlogged, is_exported=False):
            for model in unlogged:
                is_likely_sync = (time.time_ns() - model.made_ns) / 1e9 > LONG_PAUSE_IN_READINGS * model.cost_s
                if is_likely_sync or model.is_sharded or not model.is_exported_often:
                    self._log_version(model, is_likely_sync=is_likely_sync, is_at_update=True)

    def after_update(self, model: Trained, num_updates: int, next_step: int) -> None:
        with self._lock:
            model.renew(num_updates)
            model.step = next_step
        for copy in self.copies:
            copy.calls.is_hinted = True

    def on_receive(self, tensors: list[torch.Tensor]) -> None:
        for copy in self.copies:
            copy.calls.is_hinted |= any(tuple(tensor.shape) in copy.shapes for tensor in tensors)

    @_guarded
    def log_probs(self, trainer: Any, rollout: Any, mask: Any, source: str | None) -> None:
        try:
            with compat.unobserved():
                numbers = HostCopy(log_probs.summary(trainer, rollout, mask), self._reader.devices)
        except log_probs.BadArguments as problem:
            self._warn("probe.log_probs", f"probe.log_probs records nothing: {problem}")
            return
        time_ns = time.time_ns()
        self._outbox.release()
        if self._outbox.has_room:
            self._outbox.put(numbers, lambda: [log_probs.entry(numbers.tensor.tolist(), time_ns, source)])

    def poll(self) -> None:
        """Log what the devices have delivered. Any thread may call it."""
        if self._outbox.is_waiting and not compat.is_capturing_any_graph():
            self._reader.devices.poll()
            self._outbox.poll()

    def _is_wanted(self, models: list[Trained], *, is_exported: bool) -> bool:
        """For a copy that has never changed, a few versions are enough to tell that it is behind."""
        demand = self._log.demand()
        is_early = is_exported or any(model.num_logged < NUM_VERSIONS_FOR_STILL_COPY for model in models)
        if demand == "changing copy" or (demand == "copy" and is_early):
            self._outbox.release()
            return True
        return is_exported and bool(self.copies) and self._outbox.is_released

    @_guarded
    def _on_export(self, module: nn.Module) -> None:
        unlogged = [model for model in self.trained if id(module) in model.member_ids and not model.is_logged]
        if unlogged and self._is_wanted(unlogged, is_exported=True):
            for model in unlogged:
                if model.is_whole(module):
                    model.exported_at_s.append(time.monotonic())
                self._log_version(model, is_likely_sync=model.is_whole(module), is_at_update=False)

    def _on_load(self, module: nn.Module, change: int) -> None:
        with self._lock:
            self._num_loading += change
            for copy in self.copies:
                if id(module) in copy.member_ids:
                    copy.calls.note_load()
            for model in self.trained:
                if model.is_whole(module):
                    model.renew(0)
                    # Unless this version is logged, a rollback would look like a worker's own.
                    model.exported_at_s.clear()

    def _log_version(self, model: Trained, *, is_likely_sync: bool, is_at_update: bool) -> None:
        if model.is_logged or model.is_replica:
            return
        if not model.is_sharded and not self._budget.allows(is_likely_sync=is_likely_sync):
            return
        started_s = time.thread_time()
        pieces = [piece for piece in self._pieces(model) if not piece.is_replica]
        is_sharded = any(piece.shard for piece in pieces)
        if model.is_sharded and not is_at_update and not _has_layout(pieces, model):
            return  # FSDP has gathered some parameters for a forward pass
        model.is_sharded |= is_sharded
        model.is_logged = True
        model.num_logged += 1
        if pieces and (snapshot := self._snapshot(pieces)):
            make = functools.partial(model.entries_of, snapshot, model.number, model.step, model.made_ns)
            self._outbox.put(snapshot, make)
            self._charge(model, started_s, snapshot)

    def _log_use(self, copy: Copy, step: int | None) -> None:
        started_s = time.thread_time()
        pieces = self._pieces(copy)
        # Another process writes to shared memory at any time, so no reading would be of one moment.
        if any(_is_in_shared_memory(piece.tensor) for piece in pieces[:1]):
            return
        calls = copy.calls
        use = entries.Use(
            time_ns=time.time_ns(),
            model=copy.name,
            call=calls.num_calls - 1,
            step=step,
            caller=copy.caller,
            was_loaded=calls.was_loaded,
            was_busy_until_ns=calls.busy_until_ns,
        )
        if pieces and (snapshot := self._snapshot(pieces)):
            copy.shapes = {piece.shape for piece in pieces if len(piece.shape) > 1}
            self._outbox.put(snapshot, functools.partial(self._entries_of_use, copy, snapshot, use))
            self._charge(copy, started_s, snapshot)
            calls.note_check(copy.cost_s)

    def _entries_of_use(self, copy: Copy, snapshot: Snapshot, use: entries.Use) -> list[entries.Entry]:
        made = copy.entries_of(snapshot, use)
        if copy.is_changed:
            self._nan_at_s = -math.inf
            self._outbox.release()
            if not self.trained or self._is_gathered(snapshot):
                self._log.announce("copy")
                self._log.announce("changing copy")
        return made

    def _is_gathered(self, copy: Snapshot) -> bool:
        """Whether a copy here may be of other ranks' shards too, unlike a moving average of this rank's own."""
        has_shards = any(description.shard for description in copy.descriptions)
        return not has_shards and any(model.is_sharded for model in self.trained)

    def _pieces(self, model: Model) -> list[Piece]:
        module = model.module()
        if module is None:
            return []
        with compat.unobserved():
            return pieces_of(module, self._declared(model.name))[: entries.MAX_TENSORS]

    def _snapshot(self, pieces: list[Piece]) -> Snapshot | None:
        if self._reader.devices.is_capturing(local_part(pieces[0].tensor)) or not self._outbox.has_room:
            return None
        snapshot = Snapshot(pieces, self._reader)
        self._reader.devices.poll()
        return snapshot

    def _charge(self, model: Model, started_s: float, snapshot: Snapshot) -> None:
        model.cost_s = time.thread_time() - started_s + snapshot.device_s
        self._budget.spend(model.cost_s, len(snapshot.descriptions))

    def _fetch_from_device(self) -> None:
        if time.monotonic() - self._requested_at_s >= COPY_FROM_DEVICE_EVERY_S:
            self._requested_at_s = time.monotonic()
            self._reader.devices.request()
        self._reader.devices.poll()

    def _are_finite(self, inputs: Any) -> bool | None:
        """A mask's -Inf counts as finite."""
        tensors = [tensor for _, tensor in self._pytree.value(inputs)[0] if isinstance(tensor, torch.Tensor)]
        if not all(tensor.is_cpu for tensor in tensors):
            return None
        read = [Statistics.unpack(self._reader.read(tensor)[1]) for tensor in tensors]
        return not any(own.num_nan or own.num_pos_inf for own in read)

    def _log_nan(
        self, model: str, where: str, step: int | None, size: int, were_inputs_finite: bool | None, packed: bytes
    ) -> None:
        num_nan = 0 if is_finite(packed) else Statistics.unpack(packed).num_nan
        if not num_nan or time.monotonic() - self._nan_at_s < NAN_EVERY_S:
            return
        self._nan_at_s = time.monotonic()
        entry = entries.NonFinite(
            time_ns=time.time_ns(),
            model=model,
            where=where,
            step=step,
            num_nan=num_nan,
            numel=size,
            were_inputs_finite=were_inputs_finite,
        )
        self._outbox.put(None, lambda: [entry])

    def _close(self) -> None:
        _guarded(WeightWatch.poll)(self)
        self.is_on = False
        self._log.close()


def _has_layout(pieces: list[Piece], model: Trained) -> bool:
    shards = [(description.name, description.shard) for description in model.logged_layout or ()]
    return shards == [(piece.name, piece.shard) for piece in pieces]


def _is_in_shared_memory(tensor: Any) -> bool:
    local = local_part(tensor)
    return type(local) in (torch.Tensor, nn.Parameter) and local.is_cpu and local.is_shared()


def new_model(kind: Callable[..., Any], name: str, module: nn.Module, **fields: Any) -> Any:
    return kind(name, weakref.ref(module), {id(member) for member in module.modules()}, **fields)
