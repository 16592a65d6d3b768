"""The calls that torch_npu makes to HCCL's back end directly, so that no c10d operator sees them.

Its `gather` is one of the back end's `gather` or `allgather`, and is journalled as what it runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from probe.worker_hooks.capture.communication import COLLECTIVE_SIGNALS
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.hooks.collectives import Collectives

# Each call's `op`, and its arguments as a c10d operator names them.
Calls = list[tuple[str, dict[str, Any]]]


def _allgather(output_tensors: Any, input_tensors: Any, opts: Any = None) -> Calls:
    return [("all_gather", {"output_tensors": output_tensors, "input_tensors": input_tensors})]


def _gather(output_tensors: Any, input_tensors: Any, opts: Any) -> Calls:
    return [("gather", {"output_tensors": output_tensors, "input_tensors": input_tensors, "root_rank": opts.rootRank})]


def _all_gather_uneven(output: Any, input: Any, output_split_sizes: Any = (), opts: Any = None) -> Calls:
    return [("all_gather", {"output_tensor": output, "input_tensor": input})]


def _reduce_scatter_uneven(output: Any, input: Any, input_split_sizes: Any = (), opts: Any = None) -> Calls:
    name = opts.reduceOp.op.name if opts else "SUM"
    return [("reduce_scatter", {"output_tensor": output, "input_tensor": input, "reduce_op_name": name})]


def _batch(op_types: list[str], tensors: list[torch.Tensor], peers: list[int]) -> Calls:
    calls: Calls = []
    for op_type, tensor, peer in zip(op_types, tensors, peers, strict=True):
        if op_type == "isend":
            calls.append(("send", {"tensors": [tensor], "dst": peer}))
        else:
            calls.append(("recv", {"tensors": [tensor], "src": peer}))
    return calls


# By method of the back end, a function with its signature that says which calls it makes.
_METHODS: dict[str, Callable[..., Calls]] = {
    "allgather": _allgather,
    "gather": _gather,
    "all_gather_into_tensor_uneven": _all_gather_uneven,
    "reduce_scatter_tensor_uneven": _reduce_scatter_uneven,
    "batch_isend_irecv": _batch,
}


def watch_hccl(backend_type: Any, recorder: Recorder, collectives: Collectives, patches: Patches) -> None:
    """Wrap the methods of `ProcessGroupHCCL`. The dispatcher calls their C++, so no call is seen twice."""

    def wrap(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @compat.never_compiled
        def method(backend: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, backend, *args, **kwargs)
            if not recorder.policy.is_on:
                return run()
            try:
                group = _group_of(backend)
                calls = _METHODS[name](*args, **kwargs)
                for _, arguments in calls:
                    arguments["process_group"] = group.boxed()
            except Exception as error:
                recorder.diagnostics.fail(f"some {name} calls", error, COLLECTIVE_SIGNALS, lost_collectives=True)
                calls = []
            if not calls:
                return run()
            if name == "batch_isend_irecv":
                return collectives.run_batch(group, calls, run)
            return collectives.run_call(*calls[0], run)

        return method

    for name in _METHODS:
        if hasattr(backend_type, name):
            patches.replace(backend_type, name, wrap(name, getattr(backend_type, name)))


def _group_of(backend: Any) -> Any:
    device = torch.device("npu")
    for group in list(dist.distributed_c10d._world.pg_map):
        if device in group._device_types:
            own = group._get_backend(device)
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            if getattr(own, "wrapped_pg", own) is backend:
                return group
    raise LookupError("torch.distributed knows no group with this back end")
