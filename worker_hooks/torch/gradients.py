"""Records the gradient of a tensor when autograd produces it, and leaves the graph as it is."""

from typing import Any

import torch
from torch import nn

from ..recorder import BACKWARD, Call, Recorder
from ..values import Found
from . import private

# The call that a gradient belongs to, its role and slot, and the shape to give it if that is not its own.
Watcher = tuple[Call, str, str, torch.Size | None]


class NodeHook:
    """One per autograd node, however many modules share its outputs, so that each gradient is read once."""

    __slots__ = ("recorder", "step", "watchers")

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.step = recorder.clock.step
        self.watchers: dict[int, list[Watcher]] = {}

    @private.never_compiled
    def __call__(self, gradients: tuple[Any, ...]) -> None:
        for index, watchers in self.watchers.items():
            _record(self.recorder, watchers, gradients[index])


def _record(recorder: Recorder, watchers: list[Watcher], gradient: Any) -> None:
    if gradient is None or not recorder.is_active:
        return
    try:
        reading = recorder.read(gradient)
        # Reversed, the order is backward's own: consumers, and then producers from the outside in.
        for call, role, slot, shape in reversed(watchers):
            shaped = reading if shape is None else (reading[0]._replace(shape=tuple(shape)), reading[1])
            recorder.record(call, role, slot, gradient, shaped)
    except Exception as error:
        recorder.fail("gradients", error)


class Gradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._leaf_handles: dict[int, Any] = {}
        recorder.step_listeners.append(self._drop_old_leaf_hooks)
        self._old_leaf_handles: set[int] = set()

    def watch(
        self, call: Call, role: str, found: Found, first_node: int | None = None, *, with_parameters: bool = False
    ) -> None:
        """`first_node` is the autograd sequence number from which nodes were made by this call itself."""
        call = Call(call.seq, call.site, BACKWARD, call.microbatch, call.stack)
        for slot, tensor in found:
            if not isinstance(tensor, torch.Tensor) or not tensor.requires_grad:
                continue
            shape = None
            if first_node is not None and (base := tensor._base) is not None and _stands_for(base, tensor, first_node):
                # An in-place operator on a view replaces the view's node, and a hook on that would never run.
                tensor, shape = base, tensor.shape
            try:
                node = tensor.grad_fn
            except RuntimeError:  # a view that autograd refuses to rebase, and that the job may never use
                continue
            if node is not None:
                self._watch_node(node, tensor.output_nr, (call, role, slot, shape))
            elif (with_parameters or not isinstance(tensor, nn.Parameter)) and not private.is_functorch_wrapper(tensor):
                self._watch_leaf(tensor, (call, role, slot, None))

    def _watch_node(self, node: Any, index: int, watcher: Watcher) -> None:
        recorder, metadata = self._recorder, node.metadata
        hook = metadata.get("probe")
        if hook is None or hook.recorder is not recorder:
            hook = metadata["probe"] = NodeHook(recorder)
            node.register_prehook(hook)
        elif hook.step != recorder.clock.step:
            hook.step, hook.watchers = recorder.clock.step, {}
        hook.watchers.setdefault(index, []).append(watcher)

    def _watch_leaf(self, tensor: torch.Tensor, watcher: Watcher) -> None:
        """A leaf outlives its graph, so its hook runs once."""

        @private.never_compiled
        def hook(gradient: Any) -> None:
            if self._leaf_handles.pop(handle.id, None) is not None:
                handle.remove()
                _record(self._recorder, [watcher], gradient)

        handle = tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))
        self._leaf_handles[handle.id] = handle

    def _drop_old_leaf_hooks(self) -> None:
        """Those of the step before last: the last one's end may have been placed before a forward that is under way."""
        for key in self._old_leaf_handles & self._leaf_handles.keys():
            self._leaf_handles.pop(key).remove()
        self._old_leaf_handles = set(self._leaf_handles)

    def remove_hooks(self) -> None:
        while self._leaf_handles:
            self._leaf_handles.popitem()[1].remove()


def _stands_for(base: torch.Tensor, view: torch.Tensor, first_node: int) -> bool:
    node = base.grad_fn
    is_same = type(base) is torch.Tensor and base.numel() == view.numel() and base.dtype == view.dtype
    return is_same and node is not None and node._sequence_nr() >= first_node and _both_contiguous(base, view)


def _both_contiguous(base: torch.Tensor, view: torch.Tensor) -> bool:
    return not view.is_nested and base.is_contiguous() and view.is_contiguous()
