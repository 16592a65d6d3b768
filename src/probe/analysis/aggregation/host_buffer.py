"""Holds the pieces of one host's ranks until their steps are judged, and reports their headers as arrays."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from probe.analysis.aggregation.pieces import HEADERS, Body, Header, HostReport, Piece, PieceKey, StepReport
from probe.analysis.state.spill import Spill, Spilled

# Past this, as in a long step, records wait in a temporary file.
MAX_BYTES_IN_MEMORY = 256 << 20


class _Step:
    """The bodies of one step. Replicas' shared parts are held once."""

    def __init__(self) -> None:
        self.keys: list[PieceKey] = []
        self.shared: dict[bytes, bytes] = {}
        self.num_bytes = 0


class HostBuffer:
    """The core of an aggregator, and of a reader of files."""

    def __init__(self) -> None:
        self._unreported: list[Piece] = []
        self._bodies: dict[PieceKey, Body] = {}
        # Those that were not asked for with the body.
        self._records: dict[PieceKey, bytes | Spilled] = {}
        self._steps: dict[int, _Step] = defaultdict(_Step)
        self._num_bytes = 0
        self._spill = Spill()

    def add(self, piece: Piece, *, sends_records: bool = False) -> None:
        key = (piece.header.rank, piece.header.number)
        step = self._steps[piece.header.step]
        shared, own, records = piece.body
        if records is not None and not sends_records:
            self._keep_records(key, records, step)
            records = None
        self._bodies[key] = Body(tuple(step.shared.setdefault(part, part) for part in shared), own, records)
        step.keys.append(key)
        self._unreported.append(piece)

    def report(self) -> HostReport:
        """Of the pieces since the last."""
        headers: dict[int, list[Header]] = defaultdict(list)
        buffers: dict[int, dict[int, bytes]] = defaultdict(dict)
        timings: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        notes = []
        for piece in self._unreported:
            header = piece.header
            headers[header.step].append(header)
            if piece.buffers is not None:
                buffers[header.step][header.buffers] = piece.buffers
            if piece.notes is not None:
                notes.append(((header.rank, header.number), piece.notes))
            for step, *values in piece.timings:
                timings[int(step)].append((header.rank, *values))
        self._unreported = []
        return HostReport(
            {step: StepReport(np.array(headers[step], HEADERS).tobytes(), buffers[step]) for step in sorted(headers)},
            notes,
            {step: np.array(rows, np.float64).tobytes() for step, rows in timings.items()},
        )

    def bodies(self, keys: Iterable[PieceKey]) -> list[Body | None]:
        """None for a piece that it does not hold."""
        return [self._bodies.get(key) for key in keys]

    def records(self, key: PieceKey) -> bytes | None:
        records = self._records.get(key)
        return records.load() if isinstance(records, Spilled) else records

    def release(self, before_step: int) -> None:
        """A piece that has not been reported stays in any case."""
        before_step = min([before_step, *(piece.header.step for piece in self._unreported)])
        for number in [number for number in self._steps if number < before_step]:
            step = self._steps.pop(number)
            self._num_bytes -= step.num_bytes
            for key in step.keys:
                self._bodies.pop(key, None)
                self._records.pop(key, None)

    def _keep_records(self, key: PieceKey, records: bytes, step: _Step) -> None:
        if self._num_bytes >= MAX_BYTES_IN_MEMORY:
            self._records[key] = self._spill.store(records)
            return
        self._records[key] = records
        self._num_bytes += len(records)
        step.num_bytes += len(records)
