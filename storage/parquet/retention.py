"""Which steps keep their records and calls under `keep_steps`: the first, the last, and those around trouble."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.schema import BULK_TABLES, Batch

# The first steps show which parameters are replicas, and which non-finite values are routine.
NUM_FIRST_STEPS = 2
# As far as a birth is traced back, and as long as its consequences take.
STEPS_BEFORE = 8
STEPS_AFTER = 2
MAX_ONSETS = 32
_DAMAGE_ROLES = pa.array(["loss", "parameter", "updated", "state", "buffer"])


class Retention:
    def __init__(self, num_steps: int, first_step: int) -> None:
        self._num_steps = num_steps
        self._kept = set(range(first_step, first_step + NUM_FIRST_STEPS))
        self._damaged_at: dict[str, int] = {}
        self._onsets: set[int] = set()
        self._last_with_records = first_step

    def keep_around(self, steps: Iterable[int]) -> None:
        for step in steps:
            self._kept.update(range(step - STEPS_BEFORE, step + STEPS_AFTER + 1))

    def look_at(self, batch: Batch) -> int:
        """Note where this rank's own damage begins. Returns the batch's last step."""
        if "records" in batch:
            records = batch["records"].select(["step", "name", "role", "num_nan", "num_inf"])
            is_bad = pc.greater(pc.add(records["num_nan"], records["num_inf"]), 0)
            bad = records.filter(pc.and_(is_bad, pc.is_in(records["role"], _DAMAGE_ROLES)))
            self._note_onsets(np.unique(records["step"].to_numpy()).tolist(), bad)
        return max((pc.max(rows["step"]).as_py() or 0 for rows in batch.values()), default=0)

    def is_decided(self, step: int, judged_step: int) -> bool:
        """Whether nothing can yet come up that would keep `step`."""
        return step < judged_step - max(self._num_steps, STEPS_BEFORE)

    def select(self, batch: Batch, judged_step: int) -> Batch:
        saved = batch["tensors"]["step"].to_pylist() if "tensors" in batch else []
        kept = pa.array([*self._kept, *saved], pa.int64())
        for table in BULK_TABLES:
            if table in batch:
                steps = batch[table]["step"]
                is_recent = pc.greater_equal(steps, judged_step - self._num_steps)
                batch[table] = batch[table].filter(pc.or_(is_recent, pc.is_in(steps, kept)))
        return batch

    def _note_onsets(self, steps: list[int], bad: pa.Table) -> None:
        names: dict[int, list[str]] = {}
        for step, name in zip(bad["step"].to_pylist(), bad["name"].cast(pa.string()).to_pylist(), strict=True):
            names.setdefault(step, []).append(name)
        for step in steps:
            is_onset = any(self._damaged_at.get(name, -1) < self._last_with_records for name in names.get(step, ()))
            if is_onset and len(self._onsets) < MAX_ONSETS:
                self._onsets.add(step)
                self.keep_around([step])
            self._damaged_at |= dict.fromkeys(names.get(step, ()), step)
            self._last_with_records = step
