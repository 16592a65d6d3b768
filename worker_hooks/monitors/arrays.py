"""What the monitors need in order to compute, on a framework's tensors or on numpy's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Arrays(NamedTuple):
    """The array operations that an adapter provides, so that the monitors need no framework."""

    # The array library. It has `exp`, `log`, `amax`, `where` and `stack`, as numpy has them.
    xp: Any
    # A tensor's local values and the number of its placement. None for what has no values to compute with.
    values: Callable[[Any], tuple[Any, int | None] | None]
    # A tensor as float32, unless it has more precision.
    widen: Callable[[Any], Any]
    # A numpy array's values, on the device of the second argument.
    to_device_of: Callable[[NDArray[Any], Any], Any]
    # A tensor as a numpy array. It waits for the device.
    to_host: Callable[[Any], NDArray[Any]]
    # How many elements a temporary may have: few enough for a CPU's cache, and enough to keep a device busy.
    block_numel: Callable[[Any], int]
    # The context to compute in: no autograd, no autocast, no trace.
    unobserved: Callable[[Any], AbstractContextManager[object]]
    is_traced: Callable[[], object]
