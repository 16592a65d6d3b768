"""Journals the making of a process group, which blocks until all members have come, just as a collective does."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from probe.worker_hooks.capture.communication import Pending
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.collectives import issuing_frame


def watch_new_groups(recorder: Recorder, patches: Patches) -> None:
    """Wrap the function that makes every process group."""
    original = getattr(*compat.NEW_GROUP)
    signature = inspect.signature(original)

    @functools.wraps(original)
    @compat.never_compiled
    def make_group(*args: Any, **kwargs: Any) -> Any:
        try:
            pending = _issue(recorder, signature.bind(*args, **kwargs).arguments)
        except Exception as error:
            recorder.diagnostics.fail("the making of groups", error)
            pending = None
        if pending is None:
            return original(*args, **kwargs)
        with recorder.communication.waiting([pending]):
            result = original(*args, **kwargs)
        recorder.communication.complete(pending)
        return result

    patches.replace(*compat.NEW_GROUP, make_group)


def _issue(recorder: Recorder, arguments: Mapping[str, Any]) -> Pending | None:
    """Journal the call, if this rank is a member of the new group."""
    members = list(arguments["global_ranks_in_group"])
    if not recorder.policy.is_on or not dist.is_initialized() or dist.get_rank() not in members:
        return None
    communication = recorder.communication
    group = communication.group(
        arguments["group_name"], members, str(arguments["backend"]), arguments.get("group_desc")
    )
    return communication.issue("new_group", group, [], [], recorder.context.phase, issuing_frame())
