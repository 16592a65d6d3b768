"""Keeps out of the way while a CUDA or NPU graph is captured, and says that its replays go unrecorded."""

import functools
import weakref
from typing import Any

from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.device_reader import DeviceReader


def watch_graphs(graph_type: Any, recorder: Recorder, devices: DeviceReader, patches: Patches) -> None:
    """Wrap the capture and replay of `CUDAGraph` or `NPUGraph`."""
    begin = graph_type.capture_begin
    end = graph_type.capture_end
    replay = graph_type.replay
    # The journal's length when each capture began.
    rows_before: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    # Graphs in which there was nothing to record, such as those of compiled regions.
    without_records: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(begin)
    @compat.never_compiled
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        rows_before[graph] = recorder.journal.num_rows
        devices.set_capturing(True)
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            devices.set_capturing(False)
            raise

    @functools.wraps(end)
    @compat.never_compiled
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            devices.set_capturing(False)
            if recorder.policy.is_active and rows_before.pop(graph, None) == recorder.journal.num_rows:
                without_records.add(graph)

    @functools.wraps(replay)
    @compat.never_compiled
    def watched_replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.policy.is_active and graph not in without_records:
            kind = graph_type.__name__.replace("Graph", " graph")
            recorder.diagnostics.warn(
                "graphs", f"what runs in the replay of a {kind} is not recorded, only what is around it"
            )
        return replay(graph, *args, **kwargs)

    patches.replace(graph_type, "capture_begin", capture_begin)
    patches.replace(graph_type, "capture_end", capture_end)
    patches.replace(graph_type, "replay", watched_replay)
