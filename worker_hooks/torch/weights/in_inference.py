"""The only hooks of a process that computes with a model and has no optimizer, such as a rollout engine."""

import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from probe.storage.remote.stores import Store
from probe.storage.weights.writer import WeightLog
from probe.utils import formatting
from probe.utils.logs import get_logger
from probe.worker_hooks.capture.module_registry import MAX_SEARCHES_FOR_MODELS, MAX_SEARCHES_FOR_OTHERS, outermost
from probe.worker_hooks.output.holder import HolderDescription
from probe.worker_hooks.patches import Patches, live_instances
from probe.worker_hooks.torch import compat, distributed
from probe.worker_hooks.torch.module_registry import children_of, unwrapped
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.weights.calls import NUM_CHECKS_ALONE, CallPattern
from probe.worker_hooks.torch.weights.models import Copy
from probe.worker_hooks.torch.weights.watch import WeightWatch, new_model

logger = get_logger(__name__)


class _Member(NamedTuple):
    """A module, and the model that it belongs to. That is None if it has no parameters."""

    reference: weakref.ref[nn.Module]
    copy: Copy | None
    name: str


class _Thread(threading.local):
    is_in_module = False


class InferenceWeights:
    """It has no steps, records and threads. An engine may run its graphs unseen, so a call of any part counts."""

    def __init__(self, store: Store) -> None:
        self._told: set[str] = set()
        holder = HolderDescription(distributed.rank_info, distributed.agree_on)
        self.watch = WeightWatch(WeightLog(store), TorchReader(), holder, self._warn)
        self._members: dict[int, _Member] = {}
        self._names: set[str] = set()
        # By whether the module had parameters.
        self._num_searches: Counter[bool] = Counter()
        self._thread = _Thread()
        self._lock = threading.RLock()

    def install(self, patches: Patches) -> None:
        watch = self.watch
        thread = self._thread
        original = nn.Module.__call__
        is_compiling = torch.compiler.is_compiling
        call_watched = self._call_watched(original)

        # Dynamo breaks its graph at a module that is made inside it, unless the wrapper closes over functions alone.
        @compat.never_compiled
        def is_watched() -> bool:
            return not thread.is_in_module and watch.is_on

        @functools.wraps(original)
        @compat.transparent
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not is_watched():
                return original(module, *args, **kwargs)
            return call_watched(module, args, kwargs)

        watch.install(patches, lambda: False)
        patches.replace(nn.Module, "__call__", __call__)
        os.register_at_fork(after_in_child=functools.partial(setattr, watch, "is_on", False))

    def _call_watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        thread = self._thread
        enter = compat.hidden_from_modes(self._enter)
        after_call = compat.hidden_from_modes(self.watch.after_call)

        @compat.transparent
        def call_watched(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            member = enter(module)
            if member is None or member.copy is None:
                return original(module, *args, **kwargs)
            try:
                thread.is_in_module = True
                output = original(module, *args, **kwargs)
            finally:
                thread.is_in_module = False
            after_call(member.copy, member.name, (args, kwargs), output, None)
            return output

        return call_watched

    def _enter(self, module: nn.Module) -> _Member | None:
        if compat.is_being_traced() or compat.tracing_state() or compat.is_capturing_any_graph():
            return None
        member = self._members.get(id(module))
        if member is None:
            try:
                member = self._register(module)
            except Exception as error:
                self.watch.is_on = False
                self._warn("weight sync", f"weight syncs are not checked ({formatting.error_summary(error)})")
        if member is None or member.copy is None:
            return None
        self.watch.before_call(member.copy, None)
        return member

    def _register(self, module: nn.Module) -> _Member:
        """A search of all objects is slow, and some jobs make a new module for each call."""
        with self._lock:
            root = module
            has_parameters = next(module.parameters(), None) is not None
            limit = MAX_SEARCHES_FOR_MODELS if has_parameters else MAX_SEARCHES_FOR_OTHERS
            if id(unwrapped(module)) not in self._members and self._num_searches[has_parameters] < limit:
                self._num_searches[has_parameters] += 1
                root = outermost(module, live_instances(nn.Module), children_of)
            known = self._members.get(id(unwrapped(root)))
            copy = known.copy if known else self._new_copy(root)
            for path, member in root.named_modules(prefix=copy.name if copy else ""):
                self._remember(member, copy, path)
            return self._members[id(module)]

    def _new_copy(self, root: nn.Module) -> Copy | None:
        if next(root.parameters(), None) is None or len(self._names) >= MAX_SEARCHES_FOR_MODELS:
            return None
        name = type(unwrapped(root)).__name__
        if name in self._names:
            name = f"{name}#{len(self._names) + 1}"
        self._names.add(name)
        copy: Copy = new_model(Copy, name, root, calls=CallPattern(NUM_CHECKS_ALONE))
        self.watch.add(copy, is_for_others=True)
        return copy

    def _remember(self, module: nn.Module, copy: Copy | None, name: str) -> None:
        key = id(module)
        members = self._members
        if key not in members:
            members[key] = _Member(weakref.ref(module, lambda _: members.pop(key, None)), copy, name)

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            logger.warning(message)
