"""Records the gradient of a tensor when autograd produces it, and leaves the graph as it is."""

import functools
from typing import Any

from probe.worker_hooks.calls import BACKWARD, Call, Use
from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.mindspore import compat
from probe.worker_hooks.recorder import Recorder


class Gradients:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # By node and output. A node has one hook, so that a gradient that several cells share is read once.
        self._uses: dict[int, dict[int, list[Use]]] = {}
        # The cell whose backward is running, as far as the gradients at the cells' borders tell.
        self.innermost: str | None = None
        recorder.clock.on_step_begin(self._begin_step)

    def watch(
        self, call: Call, role: str, found: Found, first_node: int | None = None, *, with_parameters: bool = False
    ) -> None:
        """A leaf's gradient is a result of the backward pass, and is recorded there."""
        call = call._replace(phase=BACKWARD)
        for slot, tensor in found:
            node = tensor._grad_node if isinstance(tensor, compat.BaseTensor) else None
            if node is not None and not node.is_leaf():
                uses = self._uses.get(key := node._unique_id())
                if uses is None:
                    uses = self._uses[key] = {}
                    node.register_prehook(functools.partial(self._record, uses))
                # In backward's own order: consumers, and then producers from the outside in.
                uses.setdefault(tensor._output_index, []).insert(0, (call, role, slot))

    def _record(self, uses: dict[int, list[Use]], gradients: tuple[Any, ...]) -> None:
        recorder = self._recorder
        if recorder.policy.is_active:
            compat.catch_up()
            try:
                for index, of_output in uses.items():
                    call, role, _ = of_output[-1]
                    self.innermost = (
                        call.site.name if role == "grad_output" else call.site.name.rpartition(".")[0] or None
                    )
                    if isinstance(gradients[index], compat.BaseTensor):
                        recorder.writer.put_shared(of_output, gradients[index])
            except Exception as error:
                recorder.diagnostics.fail("gradients", error, ("activation_gradients",))
        else:
            recorder.coverage.miss(("activation_gradients",))

    def _begin_step(self) -> None:
        self._uses.clear()
        self.innermost = None
