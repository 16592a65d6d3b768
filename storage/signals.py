"""The kinds of values that a step can record. The table `coverage` lists those that each step did record.

A signal is listed if reading was on at every moment at which the step would take it, even if there was nothing to
read. The user's filters (`include`, `exclude`, `scope`, `side`) hold for the whole run, and take no signal away.
"""

from typing import Literal, get_args

Signal = Literal[
    # Forward pass: the inputs and outputs of models, and of their modules or operators where those are listed too.
    "activations",
    # Backward pass: the gradients of those tensors.
    "activation_gradients",
    "modules",
    "operators",
    "loss",
    # Of parameters: before their reduction, and as applied.
    "gradients",
    # Parameters before and after the update.
    "weights",
    "optimizer_state",
    "buffers",
    # The tensors that collectives send and receive. The calls themselves are always recorded.
    "collective_values",
]

SIGNALS: tuple[Signal, ...] = get_args(Signal)
# All that is left of a step that was thinned to keep a run within `max_disk_mb`.
THINNED_SIGNALS: frozenset[str] = frozenset({"loss"})
