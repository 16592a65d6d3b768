"""Records the gradient of a tensor when autograd produces it, and leaves the graph as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from probe.worker_hooks.calls import BACKWARD, Call, Use
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat

Listener = Callable[[list[Use], Any], None]


class NodeHook:
    """One per autograd node, however many modules share its outputs, so that each gradient is read once."""

    __slots__ = ("handle", "listener", "recorder", "shapes", "step", "uses")

    def __init__(self, recorder: Recorder, listener: Listener | None) -> None:
        self.recorder = recorder
        self.listener = listener
        self.handle: Any = None
        self.step = recorder.clock.step
        # By output, in forward's order. Backward's is consumers, and then producers from the outside in.
        self.uses: dict[int, list[Use]] = {}
        # The shapes of views that an output stands for.
        self.shapes: dict[int, torch.Size] | None = None

    @compat.never_compiled
    def __call__(self, gradients: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        for index, uses in list(self.uses.items()):
            shape = self.shapes and self.shapes.get(index)
            _record(self.recorder, uses[::-1], gradients[index], shape, self.listener)


def _record(
    recorder: Recorder, uses: list[Use], gradient: Any, shape: Any = None, listener: Listener | None = None
) -> None:
    if gradient is None:
        return
    if not recorder.policy.is_active:
        recorder.coverage.miss(("activation_gradients",))
        return
    try:
        if shape:
            with compat.unobserved():
                gradient = gradient.reshape(shape)
        recorder.writer.put_shared(uses, gradient)
        if listener is not None:
            listener(uses, gradient)
    except Exception as error:
        recorder.diagnostics.fail("gradients", error, ("activation_gradients",))


class Gradients:
    """Hooks the tensors that go in and out of modules, to record their gradients and show them to `listener`."""

    def __init__(self, recorder: Recorder, listener: Listener | None) -> None:
        self._recorder = recorder
        self._listener = listener
        self.is_enabled = True
        # Hooks on leaves that have not run yet, by the handle's id, and the ids from before this step.
        self._leaf_handles: dict[int, Any] = {}
        self._old_leaf_handles: set[int] = set()
        recorder.clock.on_step_begin(self._drop_old_leaf_hooks)

    def watch(
        self, call: Call, role: str, found: SlotTensors, first_node: int | None = None, *, with_parameters: bool = False
    ) -> None:
        """Record the gradients of these tensors when they come.

        `first_node` is the autograd sequence number from which nodes were made by this call itself.
        """
        if not self.is_enabled:
            return
        call = tuple.__new__(Call, (call.seq, call.site, BACKWARD, call.microbatch, call.stack))
        for slot, tensor in found:
            if not isinstance(tensor, torch.Tensor) or not tensor.requires_grad:
                continue
            shape = None
            if first_node is not None:
                base = tensor._base
                # An in-place operator on a view replaces the view's node, and a hook on that would never run.
                if base is not None and _stands_for(base, tensor, first_node):
                    shape = tensor.shape
                    tensor = base
            try:
                node = tensor.grad_fn
            except RuntimeError:  # a view that autograd refuses to rebase, and that the job may never use
                continue
            if node is not None:
                self._watch_node(node, tensor.output_nr, (call, role, slot), shape)
            elif (with_parameters or not isinstance(tensor, nn.Parameter)) and not compat.is_functorch_wrapper(tensor):
                self._watch_leaf(tensor, (call, role, slot))

    def _watch_node(self, node: Any, index: int, use: Use, shape: torch.Size | None) -> None:
        recorder = self._recorder
        metadata = node.metadata
        hook = metadata.get("probe")
        if hook is None or hook.recorder is not recorder:
            hook = metadata["probe"] = NodeHook(recorder, self._listener)
            hook.handle = node.register_prehook(hook)
        elif hook.step != recorder.clock.step:
            hook.step = recorder.clock.step
            hook.uses = {}
        hook.uses.setdefault(index, []).append(use)
        if shape is not None:
            hook.shapes = {index: shape} | (hook.shapes or {})

    def _watch_leaf(self, tensor: torch.Tensor, use: Use) -> None:
        """A leaf outlives its graph, so its hook runs once."""

        @compat.never_compiled
        def hook(gradient: Any) -> None:
            if self._leaf_handles.pop(handle.id, None) is not None:
                handle.remove()
                _record(self._recorder, [use], gradient)

        handle = tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))
        self._leaf_handles[handle.id] = handle

    def _drop_old_leaf_hooks(self) -> None:
        """Those of the step before last: the last one's end may have been placed before a forward that is under way."""
        for key in self._old_leaf_handles:
            if handle := self._leaf_handles.pop(key, None):
                handle.remove()
        self._old_leaf_handles = set(self._leaf_handles)

    def remove_hooks(self) -> None:
        while self._leaf_handles:
            _, handle = self._leaf_handles.popitem()
            handle.remove()

    def remove_from_graph(self, roots: Any) -> None:
        """Take our hooks off all nodes that a backward pass from these tensors or edges reaches."""
        unvisited: list[Any] = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        visited: set[Any] = {None}
        while unvisited:
            node = unvisited.pop()
            if node in visited:
                continue
            visited.add(node)
            hook = node.metadata.pop("probe", None)
            if hook is not None:
                hook.handle.remove()
            unvisited += [earlier for earlier, _ in node.next_functions]


def _stands_for(base: torch.Tensor, view: torch.Tensor, first_node: int) -> bool:
    """Whether the view is only a reshape of a tensor that this call made, so that their gradients are the same."""
    node = base.grad_fn
    if type(base) is not torch.Tensor or base.numel() != view.numel() or base.dtype != view.dtype:
        return False
    if node is None or node._sequence_nr() < first_node:
        return False
    return not view.is_nested and base.is_contiguous() and view.is_contiguous()
