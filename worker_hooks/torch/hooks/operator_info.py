"""What an operator's schema says about how to record it."""

from typing import Any, NamedTuple

import torch

_UNRECORDED_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "profiler", "prim")
# Their outputs are uninitialised memory.
_ALLOCATING = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_")
# They write to their first argument without reading it.
_OVERWRITING = (
    *("copy_", "fill_", "zero_", "set_", "resize_", "resize_as_", "_foreach_copy_", "_foreach_zero_"),
    *("normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
)
_UNDECLARED_VIEWS = ("_unsafe_view", "_reshape_alias")
# Outputs, and the arguments that take them back, which hold more memory than the operator writes.
_WORKSPACES = {
    "mkldnn_rnn_layer": ("output", "3"),
    "mkldnn_rnn_layer_backward": ("input", "22"),
    "_ctc_loss": ("output", "1"),
    "_ctc_loss_backward": ("input", "6"),
    "_cudnn_rnn": ("output", "3"),
}


class OperatorInfo(NamedTuple):
    """What is known of an operator before any call of it."""

    function: Any
    name: str
    is_recorded: bool = True
    is_view: bool = False
    allocates: bool = False
    # The arguments that it writes to, each by position and by name. It doesn't read the overwritten ones.
    mutated: frozenset[str] = frozenset()
    overwritten: frozenset[str] = frozenset()
    # The role and slot of a tensor that is partly uninitialised.
    workspace: tuple[str, str] | None = None
    # It only reads its inputs and fills its outputs.
    is_ordinary: bool = False
    # Its tensors are all positional arguments of their own.
    is_flat: bool = False

    @property
    def computes(self) -> bool:
        """Whether all of its results are values that it has worked out."""
        only_moves = self.is_view or self.allocates or self.name.endswith(("set_", "resize_as_"))
        return self.is_recorded and not only_moves and self.workspace is None

    @property
    def only_fills(self) -> bool:
        """Whether it writes a constant, which may be infinite on purpose."""
        return any(word in self.name for word in ("fill", "full", "scalar_tensor", "lift_fresh"))


def describe_operator(function: Any) -> OperatorInfo:
    """Of anything that reaches a dispatch mode."""
    schema = getattr(function, "_schema", None)
    if schema is None or not isinstance(function, torch._ops.OpOverload):
        return OperatorInfo(function, f"higher_order.{function.name()}")
    namespace, _, name = schema.name.partition("::")
    mutated = set()
    overwritten = set()
    for index, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            mutated |= {str(index), argument.name}
            if argument.is_out or (index == 0 and name in _OVERWRITING):
                overwritten |= {str(index), argument.name}
    return OperatorInfo(
        function=function,
        name=f"{namespace}.{name}",
        is_recorded=namespace not in _UNRECORDED_NAMESPACES,
        is_view=function.is_view or torch.Tag.inplace_view in function.tags or name in _UNDECLARED_VIEWS,
        allocates=name in _ALLOCATING,
        mutated=frozenset(mutated),
        overwritten=frozenset(overwritten),
        workspace=_WORKSPACES.get(name),
        is_ordinary=not (mutated or name in _ALLOCATING or name in _WORKSPACES),
        is_flat=namespace == "aten" and all(map(_is_flat, schema.arguments)),
    )


def _is_flat(argument: Any) -> bool:
    kind = str(argument.type)
    if "Storage" in kind:
        return False
    if "Tensor" in kind:
        return not argument.kwarg_only and "List" not in kind
    return True
