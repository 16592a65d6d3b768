"""Plans the second run, which looks closely at only the step and ranks of an overflow."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

from probe.analysis.finding import Finding
from probe.orchestrator.job import Job
from probe.orchestrator.script_module import PickledCall
from probe.storage import layout
from probe.storage.remote import stores
from probe.utils.ranges import Ranges

MAX_OVERFLOWS_SAVED = 64


def second_run(job: Job, overflow: Finding, pickled_call: PickledCall | None, options: Mapping[str, Any]) -> Job:
    """The job again, at level `op`, until the step in which the overflow did its damage."""
    assert overflow.step is not None
    last_step = max(overflow.step, overflow.evidence["damage_step"])
    capture = job.capture.model_copy(
        update={
            "level": "op",
            "task": "overflow",
            "max_overflows": MAX_OVERFLOWS_SAVED,
            "steps": Ranges.parse(range(overflow.step, last_step + 1)),
            "ranks": Ranges.parse(overflow.ranks),
            "first_step": int(options.get("first_step", job.capture.first_step)),
            "include": (),
            "exclude": (),
            "scope": None,
            "direction": "both",
            "side": "both",
            "keep_batches": 0,
            "keep_steps": None,
        }
    )
    return dataclasses.replace(
        job,
        pickled_call=pickled_call or job.pickled_call,
        store=stores.below(job.store, layout.ZOOM),
        capture=capture,
        stops_on_error=False,
        last_step=last_step,
        identity=uuid.uuid4().hex,
    )
