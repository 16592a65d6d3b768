"""Keeps a rank's values within `max_disk_mb`: the fuller the disk, the fewer steps keep more than their loss."""

import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.events import Replay, Spike
from probe.storage.parquet.retention import Retention
from probe.storage.schema import BULK_TABLES, Batch
from probe.storage.signals import THINNED_SIGNALS

NUM_RECENT_STEPS = 100
# From this share of the limit on, one step in so many stays whole. Each is a multiple of the one before, so that ranks
# whose disks fill at different rates still have whole steps in common.
_STRIDES = ((0.4, 16), (0.6, 256), (0.75, 1 << 62))
# The journal of the part that is being written may take this share.
MAX_SHARE_OF_JOURNAL = 0.125

_TROUBLE_EVENTS = pa.array([Replay.kind, Spike.kind])
_SUMMARY_ROLES = pa.array(["loss", "loss_scale", "total_norm"])


class Thinning(Retention):
    """The first steps, the recent ones and those around trouble always stay whole."""

    def __init__(self, max_bytes: float, first_step: int) -> None:
        super().__init__(NUM_RECENT_STEPS, first_step)
        self._max_bytes = max_bytes
        self._stride = 1
        # The last step that has lost rows. It may go on in the next batch.
        self._last_thinned = -1

    @property
    def drops_rows(self) -> bool:
        return self._stride > 1

    def note_stored(self, num_bytes: int) -> None:
        for share, stride in _STRIDES:
            if num_bytes >= share * self._max_bytes:
                self._stride = stride

    def look_at(self, batch: Batch) -> int:
        if "events" in batch:
            trouble = batch["events"].filter(pc.is_in(batch["events"]["kind"], _TROUBLE_EVENTS))
            self.keep_around(trouble["step"].to_pylist())
        return super().look_at(batch)

    def select(self, batch: Batch, judged_step: int) -> Batch:
        """A step that is thinned keeps its loss, loss scale and gradient norm, and says so in `coverage`."""
        kept = self._kept_steps(batch)

        def is_whole(steps: pa.ChunkedArray) -> pa.ChunkedArray:
            is_kept = pc.or_(pc.greater_equal(steps, judged_step - self._num_steps), pc.is_in(steps, kept))
            is_due = pc.equal(pc.bit_wise_and(steps, self._stride - 1), 0)
            return pc.and_(pc.or_(is_kept, is_due), pc.not_equal(steps, self._last_thinned))

        selected = dict(batch)
        for table in filter(batch.__contains__, BULK_TABLES):
            rows = batch[table]
            is_summary = (
                pc.is_in(rows["role"], _SUMMARY_ROLES) if table == "records" else pc.equal(rows["name"], "backward")
            )
            selected[table] = rows.filter(pc.or_(is_whole(rows["step"]), is_summary.fill_null(False)))
        if "coverage" in batch:
            selected["coverage"] = _with_thinned(batch["coverage"], is_whole(batch["coverage"]["step"]).to_pylist())
        if "records" in batch:
            steps = batch["records"]["step"]
            self._last_thinned = pc.max(steps.filter(pc.invert(is_whole(steps)))).as_py() or self._last_thinned
        return selected


def _with_thinned(coverage: pa.Table, are_whole: list[bool]) -> pa.Table:
    rows = coverage.to_pylist()
    for row, is_whole in zip(rows, are_whole, strict=True):
        if not is_whole:
            row["signals"] = [signal for signal in row["signals"] if signal in THINNED_SIGNALS]
    return pa.Table.from_pylist(rows, coverage.schema)
