"""What the monitors' findings need of a step: its loss, and the size of each activation and gradient."""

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


class Magnitudes(NamedTuple):
    # "role name", in the order in which the step first shows them.
    keys: tuple[str, ...]
    # The root mean square. Of several records, the largest.
    values: NDArray[np.float32]
    # The largest of the microbatches.
    loss: float | None
    # Of all parameters: before their reduction and clipping, where that is recorded.
    gradient_norm: float | None

    def first_layer(self, is_chosen: NDArray[np.bool_]) -> tuple[str, str, int] | None:
        """The role, the name and the line of the first chosen activation or gradient."""
        keys = ((self.keys[line].partition(" "), int(line)) for line in np.flatnonzero(is_chosen))
        return next(((role, name, line) for (role, _, name), line in keys if role in _LAYER_ROLES), None)


def sizes_of(records: pa.Table) -> Magnitudes | None:
    table = records.select(["kind", "role", "name", "dtype", "shape", "mean", "norm"])
    table = table.filter(pc.and_(pc.is_in(table["role"], _ROLES), pc.is_valid(table["norm"])))
    text = {name: table[name].cast(pa.string()) for name in ("kind", "role", "name", "dtype")}
    is_kept = pc.and_(
        pc.invert(pc.is_in(text["kind"], pa.array(["op", "collective", "batch"]))),
        pc.match_substring(text["dtype"], "float"),
    ).to_numpy()
    numels = _numels(table["shape"])
    # A model may return its own loss.
    is_kept = is_kept & ~((numels == 1) & pc.is_in(text["role"], pa.array(["output", "grad_output"])).to_numpy())
    if not is_kept.any():
        return None
    roles, norms = text["role"].to_numpy()[is_kept], table["norm"].to_numpy()[is_kept]
    scale = norms[roles == "loss_scale"].max(initial=0) or 1.0
    norms = np.where(np.isin(roles, _SCALED_ROLES), norms / scale, norms)
    losses = table["mean"].to_numpy()[is_kept][roles == "loss"] / scale
    keys = (
        pc.binary_join_element_wise(text["role"], text["name"], " ")
        .filter(is_kept)
        .combine_chunks()
        .dictionary_encode()
    )
    lines, values = keys.indices.to_numpy(), np.zeros(len(keys.dictionary))
    np.maximum.at(values, lines, norms / np.sqrt(numels[is_kept]))
    gradient_norm = None
    for role in ("local_grad", "total_norm", "grad"):
        if gradient_norm is None and (is_own := roles == role).any():
            last = np.zeros(len(values))
            last[lines[is_own]] = norms[is_own]  # gradients accumulate, so the last record stands
            gradient_norm = float(np.hypot.reduce(last))
    names = tuple(keys.dictionary.to_pylist())
    return Magnitudes(names, values.clip(max=3e38).astype(np.float32), max(losses, default=None), gradient_norm)


def _numels(shapes: pa.ChunkedArray) -> NDArray[np.float64]:
    array, numels = shapes.combine_chunks(), np.ones(len(shapes))
    np.multiply.at(numels, pc.list_parent_indices(array).to_numpy(), array.flatten().to_numpy())
    return numels.clip(min=1)
