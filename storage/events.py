"""The rows of the `events` table as types. A class's `kind` and field names are part of the format."""

import dataclasses
import functools
import json
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pydantic


@dataclass(frozen=True)
class Event:
    """Something that happened on a rank and is neither a call nor a tensor. Its row has the step and the order."""

    kind: ClassVar[str]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


@dataclass(frozen=True)
class DevicePosition:
    """Where a rank's device stands among the collective calls that its host has issued. Calls are `seq`s."""

    # The call or batch that a stream waits for, and the calls that can't start before that has ended.
    # The first is empty while the stream is still computing.
    waits_in: list[int]
    queued: list[int]
    # If so, no later call can start either, but on the groups that the rank has also called from other streams.
    holds_default_stream: bool
    side_groups: list[str]
    # Whether the host is known to wait for the device.
    is_host_waiting: bool


@dataclass(frozen=True)
class Stall(Event):
    """The rank has made no progress for a while."""

    kind = "stall"
    # Since its last step or collective, and since its last Python instruction.
    quiet_s: float
    still_s: float
    # The `seq` of each collective call that it waits in.
    blocked_in: list[int]
    # Whether only the device waits, while the host is free.
    is_on_device: bool = False
    # Threads that run the user's code, and so could still make a call.
    other_threads: list[str] = field(default_factory=list)
    source: str | None = None
    frames: list[str] = field(default_factory=list)
    device: DevicePosition | None = None


@dataclass(frozen=True)
class LastPosition(Stall):
    """Where the rank stood when it was stopped."""

    kind = "last_position"


@dataclass(frozen=True)
class Resume(Event):
    """The last stall is over."""

    kind = "resume"


@dataclass(frozen=True)
class Raised(Event):
    """An exception has left a forward or a backward pass. The loop may have caught it."""

    kind = "raised"
    error: str
    where: str
    source: str | None = None


@dataclass(frozen=True)
class BackgroundThread(Event):
    """The collective calls with this `stack` come from another thread than the training's."""

    kind = "thread"
    stack: int
    name: str
    # The line that makes them, which may be a library's.
    source: str | None = None


@dataclass(frozen=True)
class Memory(Event):
    """In bytes. It is written at first, and then when the peak has risen or the room has shrunk."""

    kind = "memory"
    # With less than this share of `total` available, memory counts as having run out.
    LOW_SHARE: ClassVar[float] = 0.1
    place: Literal["host", "device"]
    used: int
    available: int
    total: int
    # The line that was running during most of the rise.
    source: str | None = None


@dataclass(frozen=True)
class DeviceHealth(Event):
    """What the driver has said of the rank's GPU since the rank began to use it. It is written when it changes."""

    kind = "device_health"
    device: str
    uuid: str
    xids: tuple[int, ...] = ()
    # Uncorrected ones.
    num_ecc_errors: int = 0
    throttled_by: str | None = None
    is_lost: bool = False


@dataclass(frozen=True)
class Gap(Event):
    """Rows were taken and then lost."""

    kind = "gap"
    reason: str
    num_records: int = 0
    lost_collectives: bool = False


@dataclass(frozen=True)
class NotRecorded(Event):
    """Something went on that probe could not record, as when a hook failed."""

    kind = "unseen"
    topic: str
    message: str
    traceback: str | None = None
    lost_collectives: bool = False


@dataclass(frozen=True)
class UnmatchedPatterns(Event):
    """By option, the user's patterns that matched no name on this rank."""

    kind = "unmatched"
    patterns: dict[str, list[str]]


@dataclass(frozen=True)
class Remark(Event):
    """Something that the reader of an imported run should know."""

    kind = "remark"
    message: str


@dataclass(frozen=True)
class Settings(Event):
    """The framework's settings that change its results."""

    kind = "settings"
    values: dict[str, Any]


@dataclass(frozen=True)
class ReplicaDeclaration(Event):
    """A data-parallel wrapper, named in `by`, keeps the parameters in `equal` the same on the ranks in `members`."""

    kind = "replicas"
    members: tuple[int, ...]
    equal: tuple[str, ...]
    # The parameters that it leaves to each rank.
    local: tuple[str, ...] = ()
    by: str = "DistributedDataParallel"


@dataclass(frozen=True)
class Trainable(Event):
    """The parameters that want a gradient. It is written when any of its fields changes."""

    kind = "trainable"
    names: frozenset[str]
    # Those that want none, and that an optimizer holds all the same.
    frozen: frozenset[str] = frozenset()
    # The others are subsets of `names`. These get a gradient, and no optimizer holds them. None if that is not known.
    unoptimized: frozenset[str] | None = None
    in_eval_mode: frozenset[str] = frozenset()
    at_zero_rate: frozenset[str] = frozenset()
    low_precision: frozenset[str] = frozenset()
    # How many of the optimizer's tensors belong to no model that runs.
    num_strays: int = 0

    def to_json(self) -> str:
        return json.dumps(vars(self), default=sorted)


Sign = Literal[
    "no update",
    "zero learning rate",
    "not cleared",
    "listed twice",
    "applied twice",
    "clipped while scaled",
    "weights reset",
    "step count lost",
    "nothing loaded",
    "empty load",
    "load overwritten",
    "load undone",
    "tie lost",
    "stale cast",
    "received weights unused",
    "seeded again",
    "eval mode",
    "dropout in eval mode",
    "probabilities as logits",
    "broadcast",
    "mean of means",
    "labels are inputs",
]


@dataclass(frozen=True)
class Observation(Event):
    """The rank has seen a sign of a silent error, from `first_step` on."""

    kind = "observation"
    sign: Sign
    where: str
    first_step: int
    # Of parameters, modules or a checkpoint's keys.
    names: tuple[str, ...] = ()
    source: str | None = None
    values: dict[str, int | float | str] = field(default_factory=dict)
    # It takes back the one with the same sign and place.
    is_withdrawn: bool = False


@dataclass(frozen=True)
class Accumulation(Event):
    """How some gradients of a model came about, in one of its first updates. Their sketches stand end to end."""

    kind = "accumulation"
    model: str
    # Of the update, among the model's.
    number: int
    first_step: int
    names: tuple[str, ...]
    source: str | None
    has_one_call_site: bool
    # By each backward pass.
    added: tuple[tuple[float, ...], ...]
    applied: tuple[float, ...]


@dataclass(frozen=True)
class OptimizerStart(Event):
    """What an optimizer began with, at its first update or at the first after a load."""

    kind = "optimizer_start"
    update: str
    step: int
    source: str | None
    # One of its parameters, and the hash of that before the update.
    parameter: str
    hash: int
    # A digest of its hyperparameters and of its parameters' sizes.
    settings: int
    # Whether it remembered earlier updates before this one, and whether it does afterwards.
    has_state: bool
    keeps_state: bool
    was_loaded: bool
    # Its model has not been updated yet, or has been loaded since.
    has_new_weights: bool
    # The first group's learning rate: now, as it was loaded, and as its scheduler has it.
    rate: float | None = None
    loaded_rate: float | None = None
    scheduled_rate: float | None = None
    scheduler: str | None = None
    is_schedule_at_start: bool = False
    # Before this one, where the optimizer counts them on the host.
    num_updates: int | None = None


@dataclass(frozen=True)
class DataSource(Event):
    """The job takes batches from this kind of sampler. `shuffles` is None where that is not known."""

    kind = "data_source"
    name: str
    shuffles: bool | None = None
    num_workers: int = 0


@dataclass(frozen=True)
class Saturated(Event):
    """The device's overflow flag was found raised just before the next record."""

    kind = "saturated"


@dataclass(frozen=True)
class KernelDump(Event):
    """The vendor's dump of one call was saved under `path`."""

    kind = "kernel_dump"
    call: int
    name: str
    module: str | None
    path: str


@dataclass(frozen=True)
class SelfCheckFailure(Event):
    """An operator gave another result when the self-check ran it again."""

    kind = "suspect"
    call: int
    name: str
    module: str | None
    phase: str
    device: str
    source: str | None
    dtype: str
    # Whether its inputs were saved for `probe replay`.
    is_saved: bool
    check: str
    # Both relative to the result's size.
    error: float
    allowed: float
    # Which output, or for a gradient which input.
    tensor: int
    perturbation: str | None = None


@dataclass(frozen=True)
class SelfCheckSummary(Event):
    """How many calls the self-check ran again in a step, and by operator why it skipped others."""

    kind = "checked"
    count: int
    skipped: dict[str, str]


@dataclass(frozen=True)
class Altered(Event):
    """Fix mode replaced an operator's result with the oracle's."""

    kind = "altered"
    name: str


ReplayOutcome = Literal[
    # An operator made it from values that were finite, or only masks.
    "operator",
    # An operator was given it, and none that was seen had made it.
    "before",
    # It came with the model's inputs, or with the gradients of its outputs.
    "input",
    # It was in a parameter or a buffer.
    "stored",
    # It came from another rank.
    "received",
    # It did not come again in eager mode.
    "finite",
    "failed",
]
ReplayPart = Literal["forward", "backward", "loss", "loss backward", "optimizer"]
ReplayCause = Literal["data or code", "precision", "compiler", "hardware"]


@dataclass(frozen=True)
class LayerTensor:
    """What went into the operator that uses a module's weight, or came out of it."""

    module: str
    role: Literal["input", "output"]


@dataclass(frozen=True)
class Replay(Event):
    """Where a rank found its step's non-finite value, when it ran that step again."""

    kind = "replay"
    outcome: ReplayOutcome
    part: ReplayPart
    cause: ReplayCause | None = None
    # Why it failed, or why it can't tell the cause.
    reason: str | None = None
    operator: str | None = None
    # The autograd node that the operator belongs to, in a backward pass.
    node: str | None = None
    # Or in the optimizer, the parameter.
    module: str | None = None
    source: str | None = None
    function: str | None = None
    # Whether the operator's inputs are unknown, so that it may only have passed the value on.
    may_be_earlier: bool = False
    # Of the tensor that first held the value.
    dtype: str | None = None
    numel: int = 0
    num_nan: int = 0
    num_pos_inf: int = 0
    num_neg_inf: int = 0
    # The lowest and highest finite value of each of the operator's inputs, and whether one held a mask.
    input_ranges: tuple[tuple[float, float], ...] = ()
    has_masked_input: bool = False
    microbatch: int = 0
    # Along the first dim of the model's first input, if only some of them hold the value.
    samples: tuple[int, ...] = ()
    is_batch_saved: bool = False
    # The row of `calls` under which the operator's inputs are saved.
    call: int | None = None
    # Of a forward fault that only the compiled graphs have shown, as far as their layers could be seen.
    last_finite: LayerTensor | None = None
    first_nonfinite: LayerTensor | None = None


@dataclass(frozen=True)
class Spike(Event):
    """A rank's loss or gradient norm has leapt, and it has looked for the samples behind that."""

    kind = "spike"
    metric: Literal["loss", "gradient_norm"]
    value: float
    usual: float
    microbatch: int = 0
    samples: tuple[int, ...] = ()
    # What they stand out in, and by how many times the median of their batch.
    quantity: str | None = None
    factor: float | None = None
    # Why it could not look.
    reason: str | None = None
    is_batch_saved: bool = False


_TYPES: dict[str, type[Event]] = {
    event_type.kind: event_type for event_type in (*Event.__subclasses__(), *Stall.__subclasses__())
}


def parse(kind: str, data: str) -> Event | None:
    """The event of a row, or None for a kind that this version does not know. Raises ValueError on bad data."""
    if kind not in _TYPES:
        return None
    fields = json.loads(data)
    event = _validator(kind).validate_python(fields)
    if isinstance(event, NotRecorded) and "lost_collectives" not in fields:
        # Format version 1 told this only by the topic.
        return dataclasses.replace(event, lost_collectives=event.topic.endswith(" calls"))
    return event


@functools.cache
def _validator(kind: str) -> pydantic.TypeAdapter[Event]:
    return pydantic.TypeAdapter(_TYPES[kind])
