"""The Arrow schemas of a run's tables. They are all that capture and analysis share."""

import functools

import pyarrow as pa

FORMAT_VERSION = 2
SKETCH_SIZE = 16

# The order is part of the journal's format.
PHASES = ("user", "forward", "recompute", "backward", "clip", "optimizer")
P2P_OPS = ("send", "recv")
REDUCING_OPS = ("all_reduce", "reduce", "reduce_scatter")
# The large tables. They are packed in the journal, and `keep_steps` drops rows only from them.
BULK_TABLES = ("records", "calls")

# A completion's error starts with this if the operation never began.
REFUSED = "refused: "

# The only mesh axis of a placement that the user has declared for a plain tensor.
DECLARED_AXIS = "declared"
# The placement of a range of the flattened tensor.
FLAT_SHARD = "Flat"
# After a parameter's name, it names the float32 copy that the optimizer updates in its place.
MASTER_SUFFIX = ".main_param"

# How an imported step ends: nothing tells whether an update followed.
DUMPED = "dump"

# Each table's rows from one rank, by table name. A table with no rows may be absent.
Batch = dict[str, pa.Table]

PARTITION = pa.schema([("attempt", pa.int32()), ("world", pa.string()), ("rank", pa.int32())])

_INT = pa.int64()
_TEXT = pa.string()
_FLOAT = pa.float64()
_INTS = pa.list_(pa.field("element", _INT))
_TEXTS = pa.list_(pa.field("element", _TEXT))


def _table(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({"step": _INT, "seq": _INT, **columns})


TABLES = {
    "records": _table(
        microbatch=pa.int32(),
        call=_INT,
        phase=_TEXT,
        kind=_TEXT,
        name=_TEXT,
        module=_TEXT,
        role=_TEXT,
        slot=_TEXT,
        dtype=_TEXT,
        shape=_INTS,
        device=_TEXT,
        placement=_INT,
        global_positions=pa.bool_(),
        unread=_TEXT,
        min=_FLOAT,
        max=_FLOAT,
        mean=_FLOAT,
        norm=_FLOAT,
        num_nan=_INT,
        num_inf=_INT,
        num_neg_inf=_INT,
        num_zero=_INT,
        hash=pa.uint64(),
        sketch=pa.list_(pa.field("element", _FLOAT)),
        crc32=_INT,
        storage=pa.uint64(),
        requires_grad=pa.bool_(),
    ),
    "calls": _table(
        microbatch=pa.int32(),
        parent=_INT,
        forward_call=_INT,
        phase=_TEXT,
        kind=_TEXT,
        name=_TEXT,
        module=_TEXT,
        stack=_INT,
        arguments=_TEXT,
    ),
    "collectives": _table(
        time_ns=_INT,
        phase=_TEXT,
        module=_TEXT,
        stack=_INT,
        op=_TEXT,
        group=_TEXT,
        group_seq=_INT,
        dtype=_TEXT,
        input_numels=_INTS,
        output_numels=_INTS,
        reduce_op=_TEXT,
        root=_INT,
        input_splits=_INTS,
        output_splits=_INTS,
        peer=_INT,
        tag=_INT,
    ),
    "completions": _table(time_ns=_INT, call=_INT, peer=_INT, error=_TEXT),
    "groups": _table(group=_TEXT, members=_INTS, backend=_TEXT, description=_TEXT),
    "placements": _table(
        placement=_INT,
        mesh_shape=_INTS,
        mesh_axes=_TEXTS,
        mesh_ranks=_INTS,
        placements=_TEXTS,
        global_shape=_INTS,
        offset=_INTS,
    ),
    "modules": _table(name=_TEXT, parent=_TEXT, type=_TEXT, source=_TEXT, parameters=_TEXTS),
    "stacks": _table(stack=_INT, source=_TEXT, frames=_TEXTS),
    "tensors": _table(record=_INT, dtype=_TEXT, num_bytes=_INT),
    "events": _table(time_ns=_INT, kind=_TEXT, data=_TEXT),
    "monitors": _table(name=_TEXT, tensor=_TEXT, slot=_TEXT, metric=_TEXT, value=_FLOAT, weight=_FLOAT, placement=_INT),
    "scalars": _table(time_ns=_INT, name=_TEXT, value=_FLOAT),
    "timings": _table(waited_s=_FLOAT, between_passes_s=_FLOAT, gc_s=_FLOAT, input_numel=_INT),
    "coverage": _table(signals=_TEXTS),
    # Last, because a segment counts as stored once its part of this table exists.
    "steps": _table(time_ns=_INT, ended_by=_TEXT),
}

# By table, its last columns, which an older part lacks. They read as null there.
ADDED_COLUMNS = {"records": ["requires_grad"]}

FINDINGS = pa.schema(
    {
        "kind": _TEXT,
        "severity": _TEXT,
        "step": _INT,
        "ranks": _INTS,
        "where": _TEXT,
        "source": _TEXT,
        "message": _TEXT,
        "evidence": _TEXT,
    }
)

WEIGHT_VERSIONS = pa.schema(
    {
        "time_ns": _INT,
        "role": _TEXT,
        "worker": _TEXT,
        "world": _TEXT,
        "rank": _INT,
        "model": _TEXT,
        "step": _INT,
        "trained_model": _TEXT,
        "version": _INT,
        "trainer_step": _INT,
        "lag": _INT,
        "is_flawed": pa.bool_(),
    }
)


def with_partition(table: str) -> pa.Schema:
    """A table's schema with the columns that its folders give: `attempt`, `world` and `rank`."""
    return pa.schema([*TABLES[table], *PARTITION])


@functools.cache
def with_encoded_text(table: str) -> pa.Schema:
    """A table's schema in memory. The bulk tables repeat a few texts, so those are dictionary-encoded."""
    if table not in BULK_TABLES:
        return TABLES[table]
    fields = []
    for field in TABLES[table]:
        if field.type == _TEXT:
            field = field.with_type(pa.dictionary(pa.int32(), _TEXT))
        fields.append(field)
    return pa.schema(fields)
