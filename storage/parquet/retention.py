"""Which steps keep their records and calls under `keep_steps`: the first, the last, and those around trouble."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.schema import BULK_TABLES, Batch

# The first steps show which parameters are replicas, and which non-finite values are expected.
NUM_FIRST_STEPS = 2
# As far as a non-finite value is traced back, and as long as its consequences take.
STEPS_BEFORE = 8
STEPS_AFTER = 2
MAX_ONSETS = 32
# A non-finite value in one of these does real damage. Elsewhere it may be harmless.
_DAMAGE_ROLES = pa.array(["loss", "parameter", "updated", "state", "buffer"])


class Retention:
    """Drops one rank's records and calls before they are compacted. The other tables keep every step."""

    def __init__(self, num_steps: int, first_step: int) -> None:
        self._num_steps = num_steps
        self._kept = set(range(first_step, first_step + NUM_FIRST_STEPS))
        # By a tensor's name, the last step at which it was not finite.
        self._last_nonfinite_step: dict[str, int] = {}
        # The steps at which a tensor stopped being finite.
        self._onsets: set[int] = set()
        # The last two steps that had records. One may go on in the next segment.
        self._previous_step = self._last_step = first_step

    @property
    def drops_rows(self) -> bool:
        """Until it does, segments need not be looked at, nor held back."""
        return True

    def note_stored(self, num_bytes: int) -> None:
        """Of all that the rank has compacted so far."""

    def keep_around(self, steps: Iterable[int]) -> None:
        """Keep these steps, and those just before and after them."""
        for step in steps:
            self._kept.update(range(step - STEPS_BEFORE, step + STEPS_AFTER + 1))

    def look_at(self, batch: Batch) -> int:
        """Keep the steps at which this rank's own tensors stop being finite. Returns the batch's last step."""
        if "records" in batch:
            records = batch["records"].select(["step", "name", "role", "num_nan", "num_inf"])
            is_nonfinite = pc.greater(pc.add(records["num_nan"], records["num_inf"]), 0)
            damaged = records.filter(pc.and_(is_nonfinite, pc.is_in(records["role"], _DAMAGE_ROLES)))
            steps = np.unique(records["step"].to_numpy()).tolist()
            self._note_onsets(steps, damaged)
        return max((pc.max(rows["step"]).as_py() or 0 for rows in batch.values()), default=0)

    def is_decided(self, step: int, judged_step: int) -> bool:
        """Whether nothing can yet come up that would keep `step`."""
        return step < judged_step - max(self._num_steps, STEPS_BEFORE)

    def select(self, batch: Batch, judged_step: int) -> Batch:
        """The batch without the records and calls that are not kept. A step with a saved tensor is kept."""
        kept = self._kept_steps(batch)
        for table in BULK_TABLES:
            if table in batch:
                steps = batch[table]["step"]
                is_recent = pc.greater_equal(steps, judged_step - self._num_steps)
                batch[table] = batch[table].filter(pc.or_(is_recent, pc.is_in(steps, kept)))
        return batch

    def _kept_steps(self, batch: Batch) -> pa.Array:
        kept_steps = list(self._kept)
        if "tensors" in batch:
            kept_steps += batch["tensors"]["step"].to_pylist()
        return pa.array(kept_steps, pa.int64())

    def _note_onsets(self, steps: list[int], damaged: pa.Table) -> None:
        names_by_step: dict[int, list[str]] = {}
        all_names = damaged["name"].cast(pa.string()).to_pylist()
        for step, name in zip(damaged["step"].to_pylist(), all_names, strict=True):
            names_by_step.setdefault(step, []).append(name)
        for step in steps:
            if step != self._last_step:
                self._previous_step, self._last_step = self._last_step, step
            names = names_by_step.get(step, [])
            if len(self._onsets) < MAX_ONSETS and any(map(self._was_finite_before, names)):
                self._onsets.add(step)
                self.keep_around([step])
            self._last_nonfinite_step |= dict.fromkeys(names, step)

    def _was_finite_before(self, name: str) -> bool:
        return self._last_nonfinite_step.get(name, -1) < self._previous_step
