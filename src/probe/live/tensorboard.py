"""Writes the curves and the findings for TensorBoard while the job runs."""

import os
import socket
import textwrap
import time
from pathlib import Path

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from probe.analysis.finding import Finding
from probe.live.status import Status


class TensorBoardOutlet:
    """A finding is a text, and a point of the curve `findings/KIND` at its step."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{os.getpid()}.probe"
        self._writer = RecordWriter(str(folder / name))
        self._last_step = 0
        self._write(Event(file_version="brain.Event:2"))

    def tell(self, finding: Finding) -> None:
        step = self._last_step if finding.step is None else finding.step
        # Indented, so that Markdown shows it as it is.
        text = textwrap.indent(f"{finding.severity}: {finding}", "    ")
        event = Event(step=step, summary=summary.text("findings", text))
        event.summary.value.add(tag=f"findings/{finding.kind}", simple_value=1)
        self._write(event)
        self._writer.flush()

    def update(self, status: Status) -> None:
        self._last_step = status.lowest_step
        for step, tag, value in status.points:
            event = Event(step=step)
            event.summary.value.add(tag=tag, simple_value=value)
            self._write(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
