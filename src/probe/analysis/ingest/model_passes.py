"""A step's calls of whole models, each with one hash of its inputs and one of the random state that it drew from."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from probe.analysis.ingest.columns import codes, filled

# The last ones of a step. A long evaluation comes before the step's training.
MAX_PASSES = 128
_ROLES = ("input", "random_state", "grad_output")
_INPUT, _RANDOM_STATE, _GRAD_OUTPUT = range(len(_ROLES))
_MASK = (1 << 64) - 1


class ModelPass(NamedTuple):
    """A hash is 0 where there is no record."""

    seq: int
    name: str
    inputs: int
    random_state: int


class ModelPasses(NamedTuple):
    """Those of one step."""

    calls: tuple[ModelPass, ...] = ()
    # The `seq` of each that a backward pass has reached.
    trained: frozenset[int] = frozenset()

    @property
    def batches(self) -> list[ModelPass]:
        """The trained passes of the module that the step's first one is of. The others get what that one gives."""
        trained = [call for call in self.calls if call.seq in self.trained]
        return [call for call in trained if call.name == trained[0].name]


class Reader:
    """Of one batch's records and calls, with encoded text and one chunk."""

    def __init__(self, records: pa.Table, calls: pa.Table) -> None:
        is_outermost = (codes(calls["kind"], ("module",)) == 0) & (codes(calls["phase"], ("forward",)) == 0)
        is_outermost &= calls["parent"].is_null().to_numpy()
        self._call_positions = np.flatnonzero(is_outermost)
        outermost = calls.select(["seq", "name"]).take(self._call_positions)
        self._seqs = outermost["seq"].to_numpy()
        self._names = outermost["name"].cast(pa.string()).to_numpy()

        roles = codes(records["role"], _ROLES)
        positions = np.flatnonzero(roles >= 0)
        roles = roles[positions]
        owners = filled(records["call"], -1)[positions]
        is_own = np.isin(owners, self._seqs)
        # A backward pass may lie in a later batch than its forward pass.
        first_call = calls["seq"].to_numpy().min(initial=1 << 62)
        is_own |= (roles == _GRAD_OUTPUT) & (owners < first_call)
        self._positions = positions[is_own]
        self._rows = np.stack([roles[is_own], owners[is_own]], axis=1)
        self._hashes = filled(records["hash"].take(self._positions), 0)

    def read(self, records: slice, calls: slice) -> ModelPasses:
        """Of the step that has these rows."""
        start, stop = self._positions.searchsorted((records.start, records.stop)).tolist()
        first, last = self._call_positions.searchsorted((calls.start, calls.stop)).tolist()
        first = max(first, last - MAX_PASSES)
        hashes = {seq: [0, 0] for seq in self._seqs[first:last].tolist()}
        trained = set()
        for (role, seq), value in zip(self._rows[start:stop].tolist(), self._hashes[start:stop].tolist(), strict=True):
            if role == _GRAD_OUTPUT:
                trained.add(seq)
            elif seq in hashes:
                hashes[seq][role] = (hashes[seq][role] + value) & _MASK
        named = zip(hashes.items(), self._names[first:last], strict=True)
        return ModelPasses(tuple(ModelPass(seq, name, *values) for (seq, values), name in named), frozenset(trained))


def merge(earlier: ModelPasses, later: ModelPasses) -> ModelPasses:
    """Of a step that spans batches."""
    calls = (earlier.calls + later.calls)[-MAX_PASSES:]
    return ModelPasses(calls, (earlier.trained | later.trained) & {call.seq for call in calls})
