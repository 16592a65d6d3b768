"""Journals what a replay has found, and saves the batch and the operator's inputs."""

import math
from dataclasses import replace

import numpy as np

from probe.storage import events
from probe.storage.manifest import redact
from probe.worker_hooks.calls import USER, Call
from probe.worker_hooks.capture.batch_dumper import MAX_BYTES_PER_STEP, global_random_states
from probe.worker_hooks.capture.pytree import SlotTensors
from probe.worker_hooks.capture.spike_trigger import Leap
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch.step_replay.kept_arguments import KeptArguments
from probe.worker_hooks.torch.step_replay.kept_passes import KeptPass
from probe.worker_hooks.torch.step_replay.origins import Origin
from probe.worker_hooks.torch.step_replay.spike_samples import Outliers

MAX_INPUT_RANGES = 3


def report(recorder: Recorder, origin: Origin, kept: KeptPass | None, seq: int, *, saves_batch: bool) -> None:
    """`seq` is that of a row of the bad step, whose end may already lie in the past."""
    statistics = origin.values.statistics
    ranges = [(given.statistics.min, given.statistics.max) for given in origin.inputs]
    if recorder.capture.keep_batches:
        recorder.batches.save()
        is_batch_saved = True
    else:
        is_batch_saved = saves_batch and kept is not None and _save_batch(recorder, kept)
    event = events.Replay(
        outcome=origin.outcome,
        part=origin.part,
        cause=origin.cause,
        reason=redact(origin.reason),
        operator=origin.operator,
        node=origin.node,
        module=origin.module,
        source=origin.position.source,
        function=origin.position.function,
        may_be_earlier=origin.may_be_earlier,
        dtype=origin.values.dtype,
        numel=origin.values.numel,
        num_nan=statistics.num_nan,
        num_pos_inf=statistics.num_pos_inf,
        num_neg_inf=statistics.num_neg_inf,
        input_ranges=tuple(pair for pair in ranges if not math.isnan(pair[0]))[:MAX_INPUT_RANGES],
        has_masked_input=any(not given.is_finite for given in origin.inputs),
        microbatch=kept.call.microbatch if kept else 0,
        samples=origin.samples or (),
        is_batch_saved=is_batch_saved,
        call=_save_operator(recorder, origin),
        last_finite=origin.last_finite,
        first_nonfinite=origin.first_nonfinite,
    )
    recorder.journal.event(event, seq)


def report_spike(recorder: Recorder, leap: Leap, kept: KeptPass | None, found: Outliers | str | None) -> None:
    """`found` may say why the samples could not be looked for."""
    event = events.Spike(leap.metric, leap.value, leap.usual)
    if kept is not None and (isinstance(found, Outliers) or leap.metric == "loss"):
        event = replace(event, microbatch=kept.call.microbatch, is_batch_saved=_save_batch(recorder, kept))
    if isinstance(found, Outliers):
        event = replace(event, samples=found.samples, quantity=found.quantity, factor=found.factor)
    elif found is not None:
        event = replace(event, reason=redact(found))
    recorder.journal.event(event)


def _save_batch(recorder: Recorder, kept: KeptPass) -> bool:
    """As `keep_batches` would. Returns whether it was saved."""
    if not isinstance(kept.arguments, KeptArguments) or not kept.arguments.is_intact:
        return False
    inputs, _ = recorder.pytree.arguments(*kept.arguments.values())
    state = kept.random_state
    states = global_random_states(state.python, state.numpy) | state.by_generator
    model = kept.call.site
    call = kept.call._replace(site=recorder.policy.sites.get("batch", model.name, model.module))
    return _save(recorder, call, "input", inputs) and _save(recorder, call, "random_state", list(states.items()))


def _save_operator(recorder: Recorder, origin: Origin) -> int | None:
    """Returns the `seq` of the call that `probe replay` runs again."""
    if origin.call is None or origin.operator is None:
        return None
    inputs, arguments = recorder.pytree.arguments(origin.call.args, origin.call.kwargs)
    site = recorder.policy.sites.get("replay", origin.operator, origin.module)
    call = recorder.writer.begin(site, USER, recorder.clock.microbatch, 0, arguments)
    return call.seq if inputs and _save(recorder, call, "replay_input", inputs) else None


def _save(recorder: Recorder, call: Call, role: str, found: SlotTensors) -> bool:
    sizes = [
        tensor.nbytes if isinstance(tensor, np.ndarray) else tensor.numel() * tensor.itemsize for _, tensor in found
    ]
    if sum(sizes) > MAX_BYTES_PER_STEP:
        return False
    for slot, tensor in found:
        recorder.writer.record(call, role, slot, tensor, site=call.site._replace(is_saved=True))
    return recorder.dumper.has_room
