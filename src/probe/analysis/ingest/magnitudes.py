"""What the monitors' checks need of a step: its loss, and the size of each activation and gradient."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

FORWARD_ROLES = ("input", "output")
# Their size follows the loss scale.
_SCALED_ROLES = ("loss", "grad_output", "local_grad")
_LAYER_ROLES = (*FORWARD_ROLES, "grad_output", "local_grad", "grad")
_ROLES = pa.array([*_LAYER_ROLES, "loss", "loss_scale", "total_norm"])
_IGNORED_KINDS = pa.array(["op", "collective", "batch"])
_OUTPUT_ROLES = pa.array(["output", "grad_output"])
_FLOAT32_LIMIT = 3e38


class Layer(NamedTuple):
    """One activation or gradient, and its position in `Magnitudes.values`."""

    role: str
    name: str
    position: int


class Magnitudes(NamedTuple):
    """The sizes of one rank's tensors in one step, with the loss scale taken out."""

    # "role name", in the order in which the step first shows them.
    keys: tuple[str, ...]
    # The root mean square. Of several records, the largest.
    values: NDArray[np.float32]
    # The largest of the microbatches.
    loss: float | None
    # Of all parameters: before their reduction and clipping, where that is recorded.
    gradient_norm: float | None

    def first_layer(self, is_chosen: NDArray[np.bool_]) -> Layer | None:
        """The first activation or gradient among the chosen values."""
        for position in np.flatnonzero(is_chosen).tolist():
            role, _, name = self.keys[position].partition(" ")
            if role in _LAYER_ROLES:
                return Layer(role, name, position)
        return None

    def applied_gradients(self) -> dict[str, float]:
        """By parameter."""
        gradients = {}
        for key, value in zip(self.keys, self.values.tolist(), strict=True):
            if key.startswith("grad "):
                gradients[key.removeprefix("grad ")] = value
        return gradients


class Peaks(NamedTuple):
    """What `Magnitudes` are made from, once the step is whole and its loss scale is known."""

    keys: tuple[str, ...]
    # By key: the largest root mean square, and the last norm. Gradients accumulate, so their last record stands.
    largest: NDArray[np.float64]
    last_norms: NDArray[np.float64]
    loss: float | None


def peaks_of(records: pa.Table) -> Peaks | None:
    table = records.select(["kind", "role", "name", "dtype", "shape", "mean", "norm"])
    table = table.filter(pc.and_(pc.is_in(table["role"], _ROLES), pc.is_valid(table["norm"])))
    text = {name: table[name].cast(pa.string()) for name in ("kind", "role", "name", "dtype")}
    numels = _numels(table["shape"])
    is_float = pc.match_substring(text["dtype"], "float")
    is_kept = pc.and_(pc.invert(pc.is_in(text["kind"], _IGNORED_KINDS)), is_float).to_numpy()
    # A model may return its own loss.
    is_returned_loss = (numels == 1) & pc.is_in(text["role"], _OUTPUT_ROLES).to_numpy()
    is_kept = is_kept & ~is_returned_loss
    if not is_kept.any():
        return None

    norms = table["norm"].to_numpy()[is_kept]
    losses = table["mean"].to_numpy()[is_kept & pc.equal(text["role"], "loss").to_numpy()]
    keys = pc.binary_join_element_wise(text["role"], text["name"], " ").filter(is_kept).combine_chunks()
    return _by_key(keys, norms / np.sqrt(numels[is_kept]), norms, max(losses, default=None))


def merge_peaks(earlier: Peaks | None, later: Peaks | None) -> Peaks | None:
    """Of a step that spans batches."""
    if earlier is None or later is None:
        return earlier or later
    return _by_key(
        pa.array(earlier.keys + later.keys),
        np.concatenate((earlier.largest, later.largest)),
        np.concatenate((earlier.last_norms, later.last_norms)),
        max((peaks.loss for peaks in (earlier, later) if peaks.loss is not None), default=None),
    )


def magnitudes_of(peaks: Peaks) -> Magnitudes:
    roles = _roles_of(peaks.keys)
    scale = peaks.largest[roles == "loss_scale"].max(initial=0) or 1.0
    divisors = np.where(np.isin(roles, _SCALED_ROLES), scale, 1.0)
    return Magnitudes(
        keys=peaks.keys,
        values=(peaks.largest / divisors).clip(max=_FLOAT32_LIMIT).astype(np.float32),
        loss=None if peaks.loss is None else peaks.loss / scale,
        gradient_norm=_gradient_norm(roles, peaks.last_norms / divisors),
    )


def _by_key(keys: pa.Array, sizes: NDArray[np.float64], norms: NDArray[np.float64], loss: float | None) -> Peaks:
    encoded = keys.dictionary_encode()
    positions = encoded.indices.to_numpy()
    largest = np.zeros(len(encoded.dictionary))
    np.maximum.at(largest, positions, sizes)
    last_norms = np.zeros(len(largest))
    last_norms[positions] = norms
    return Peaks(tuple(encoded.dictionary.to_pylist()), largest, last_norms, loss)


@functools.lru_cache(64)
def _roles_of(keys: tuple[str, ...]) -> NDArray[np.str_]:
    return np.array([key.partition(" ")[0] for key in keys])


def _gradient_norm(roles: NDArray[np.str_], norms: NDArray[np.float64]) -> float | None:
    for role in ("local_grad", "total_norm", "grad"):
        has_role = roles == role
        if has_role.any():
            return float(np.hypot.reduce(norms[has_role]))
    return None


def _numels(shapes: pa.ChunkedArray) -> NDArray[np.float64]:
    array = shapes.combine_chunks()
    numels = np.ones(len(shapes))
    np.multiply.at(numels, pc.list_parent_indices(array).to_numpy(), array.flatten().to_numpy())
    return numels.clip(min=1)
