"""The lines of a weight log as types. A class's `kind` and field names are part of the format."""

import math
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic

FOLDER = Path("weights")
# What a process that trains nothing can tell the trainers. Each file holds the last time at which one has.
Demand = Literal["copy", "changing copy"]
DEMANDS: dict[Demand, Path] = {"copy": FOLDER / "copy.txt", "changing copy": FOLDER / "changing-copy.txt"}
CHUNK_SUFFIX = ".jsonl"
MAX_TENSORS = 1 << 18

SKETCH_SIZE = 4
# What is known of one tensor's values. `norm` is NaN if an element is not finite.
VALUES = np.dtype([("fingerprint", "<u8"), ("hash", "<u8"), ("norm", "<f4"), ("sketch", "<f4", SKETCH_SIZE)])

_Count = Annotated[int, pydantic.Field(ge=0, lt=1 << 63)]


def chunk_key(log: str, number: int) -> Path:
    return FOLDER / log / f"{number:06d}{CHUNK_SUFFIX}"


class _Entry(pydantic.BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    time_ns: _Count


class Holder(_Entry, frozen=True):
    """The process that writes the log. A later entry replaces an earlier one."""

    kind: Literal["holder"] = "holder"
    host: str
    pid: _Count
    started_ns: _Count
    # The class of the Ray actor.
    actor: str | None = None
    is_trainer: bool = False
    # These are None unless the process is a rank of the run.
    attempt: _Count | None = None
    world: str | None = None
    # Common to the ranks of its default process group.
    group: str | None = None
    rank: _Count = 0
    world_size: Annotated[int, pydantic.Field(ge=1, le=1 << 20)] = 1


class Tensor(pydantic.BaseModel, frozen=True):
    """The part of a parameter that a process holds."""

    name: str
    dtype: str
    # Of the whole parameter, as far as the process knows that.
    shape: Annotated[tuple[_Count, ...], pydantic.Field(max_length=64)]
    numel: _Count
    # It differs between the shards of a parameter, and is the same for replicas.
    shard: str = ""
    # Whether `hash` and `sketch` count positions in the whole parameter.
    has_positions: bool = True
    is_trainable: bool = False

    @property
    def whole_numel(self) -> int:
        return math.prod(self.shape)


class Layout(_Entry, frozen=True):
    """The tensors of a model, in the order in which later entries have their values."""

    kind: Literal["layout"] = "layout"
    model: str
    tensors: Annotated[tuple[Tensor, ...], pydantic.Field(max_length=MAX_TENSORS)]


class Version(_Entry, frozen=True):
    """A trained model's weights after `number` updates. The time is that of the last one."""

    kind: Literal["version"] = "version"
    model: str
    number: _Count
    # The step that computes with them.
    step: _Count
    values: bytes


class Use(_Entry, frozen=True):
    """The weights of a model that the process does not train, as it is about to be called."""

    kind: Literal["use"] = "use"
    model: str
    # How often the model was called before.
    call: _Count
    # The process's own step, if it has steps.
    step: _Count | None = None
    # A digest of the code that calls the model.
    caller: str = ""
    # Whether weights were loaded or received since the last such entry, and until when that one's calls went on.
    was_loaded: bool = False
    was_busy_until_ns: _Count = 0
    # None if they are those of the last entry.
    values: bytes | None = None


class NonFinite(_Entry, frozen=True):
    """A NaN in the output of such a model, or in what a Ray task or an actor's method has returned."""

    kind: Literal["nonfinite"] = "nonfinite"
    # None for what was returned.
    model: str | None
    where: str
    step: _Count | None = None
    num_nan: _Count
    numel: _Count
    # None if they were not read.
    were_inputs_finite: bool | None = None


class LogProbs(_Entry, frozen=True):
    """A call of `probe.log_probs`. A gap is the trainer's value less the rollout's, and means are over the tokens."""

    kind: Literal["log_probs"] = "log_probs"
    source: str | None
    num_tokens: _Count
    # Those with a NaN or an infinity, which count for nothing else.
    num_nonfinite: _Count
    trainer_mean: float
    rollout_mean: float
    mean_gap: float
    max_gap: float
    # The k3 estimate of KL(rollout, trainer).
    kl: float
    # `mean_gap` if the rollout's values are moved one token to the left, and one to the right.
    shifted_gaps: tuple[float, float]


Entry = Holder | Layout | Version | Use | NonFinite | LogProbs
PARSER: pydantic.TypeAdapter[Entry] = pydantic.TypeAdapter(Annotated[Entry, pydantic.Field(discriminator="kind")])
KINDS = ("holder", "layout", "version", "use", "nonfinite", "log_probs")
