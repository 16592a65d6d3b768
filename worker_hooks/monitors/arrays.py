"""What the monitors need in order to compute, on a framework's tensors or on numpy's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Arrays(NamedTuple):
    # It has `exp`, `log`, `amax`, `where` and `stack`, as numpy has them.
    xp: Any
    # A tensor's local values and the number of its placement. None for what has no values to compute with.
    values: Callable[[Any], tuple[Any, int | None] | None]
    # As float32, unless it is wider.
    widen: Callable[[Any], Any]
    # A numpy array's values, on the device of the second argument.
    beside: Callable[[NDArray[Any], Any], Any]
    to_host: Callable[[Any], NDArray[Any]]
    # How many elements a temporary may have: few enough for a CPU's cache, and enough to keep a device busy.
    block_numel: Callable[[Any], int]
    # Around all of it: no autograd, no autocast, no trace.
    unobserved: Callable[[Any], AbstractContextManager[object]]
    is_traced: Callable[[], object]
