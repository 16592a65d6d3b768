"""Records the gradient of a tensor when autograd produces it, and leaves the graph as it is."""

import functools
from typing import Any

from probe.worker_hooks.calls import BACKWARD, Call, Use
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.recorder import Recorder


class Gradients:
    """Puts pre-hooks on the autograd nodes of the cells' inputs and outputs."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By node and output. A node has one hook, so that a gradient that several cells share is read once.
        self._uses: dict[int, dict[int, list[Use]]] = {}
        # The cell whose backward is running, as far as the gradients at the cells' borders tell.
        self.innermost: str | None = None
        recorder.clock.on_step_begin(self._begin_step)

    def watch(
        self, call: Call, role: str, found: SlotTensors, first_node: int | None = None, *, with_parameters: bool = False
    ) -> None:
        """Record these tensors' gradients when they come. A leaf's is recorded with the backward pass's results."""
        call = call._replace(phase=BACKWARD)
        for slot, tensor in found:
            if not isinstance(tensor, compat.BaseTensor):
                continue
            node = tensor._grad_node
            if node is None or node.is_leaf():
                continue
            node_id = node._unique_id()
            uses = self._uses.get(node_id)
            if uses is None:
                uses = self._uses[node_id] = {}
                node.register_prehook(functools.partial(self._record, uses))
            # In backward's own order: consumers, and then producers from the outside in.
            uses.setdefault(tensor._output_index, []).insert(0, (call, role, slot))

    def _record(self, uses: dict[int, list[Use]], gradients: tuple[Any, ...]) -> None:
        recorder = self._recorder
        if not recorder.policy.is_active:
            recorder.coverage.miss(("activation_gradients",))
            return
        compat.synchronize()
        try:
            for index, output_uses in uses.items():
                call, role, _ = output_uses[-1]
                if role == "grad_output":
                    self.innermost = call.site.name
                else:  # backward leaves this cell for its parent
                    self.innermost = call.site.name.rpartition(".")[0] or None
                if isinstance(gradients[index], compat.BaseTensor):
                    recorder.writer.put_shared(output_uses, gradients[index])
        except Exception as error:
            recorder.diagnostics.fail("gradients", error, ("activation_gradients",))

    def _begin_step(self) -> None:
        self._uses.clear()
        self.innermost = None
