"""Runs each operator of the device `npu` with the CPU's kernel, on the same memory."""

import math
import os
import time
import types
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

state = types.SimpleNamespace(has_overflowed=False, num_waits=0, num_launches=0, dump=None, index=0)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_METADATA_ONLY = ("as_strided", "view", "_reshape_alias", "unfold")
_libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")]


def _over(tensor, blank):
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), blank.device, own.nbytes())
    storage.owner = own
    return _SET.redispatch(_CPU, blank, storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _to_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == "npu":
        blank = torch.empty(0, dtype=value.dtype)
        return _over(value, blank) if value.numel() else blank.view(value.shape)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _to_device(tensor):
    assert tensor.dtype != torch.float64, "an NPU has no float64"
    return _over(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype))


def _num_launches(name, args):
    if name == "_foreach_norm":  # torch_npu gives a kernel 24 tensors
        return math.ceil(len(args[0]) / 24)
    return int(not name.startswith("empty"))


def _run(op, *args, **kwargs):
    name, saturates = op._schema.name.partition("::")[2], os.environ.get("INF_NAN_MODE_ENABLE") == "0"
    state.num_waits += name == "_local_scalar_dense" or (name == "copy_" and args[0].is_cpu and args[2:] != (True,))
    state.num_launches += _num_launches(name, args)
    given = tree_leaves((args, kwargs))
    args, kwargs = tree_map(_to_host, (args, kwargs))
    if name == "_amp_foreach_non_finite_check_and_unscale_" and saturates and state.has_overflowed:
        state.has_overflowed = False
        args[1].fill_(1)
        return None
    originals = {id(host): own for host, own in zip(tree_leaves((args, kwargs)), given, strict=True)}
    output = op.overloadpacket(*args, **kwargs)  # Python is handed numbers where tensors wrapped them
    for host in tree_leaves((args, kwargs)):
        if isinstance(host, torch.Tensor) and host.shape != originals[id(host)].shape:  # it was resized
            _over(host, originals[id(host)])
    if saturates and not name.startswith("empty"):
        for result in tree_leaves(output):
            is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            if is_float and name not in ("fill_", "copy_") and not result.isfinite().all():
                state.has_overflowed = True
                result.nan_to_num_()
    if state.dump and state.dump["dump_op_switch"] == "on":
        path = Path(state.dump["dump_path"], "0", f"{name}.{state.dump['dump_mode']}.{time.time_ns()}")
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(output))
    return tree_map_only(
        torch.Tensor, lambda host: originals[id(host)] if id(host) in originals else _to_device(host), output
    )


def install():
    fallback, aten, c10d = _libraries
    fallback.fallback(_run, "PrivateUse1")
    for name in _METADATA_ONLY:
        op = getattr(torch.ops.aten, name).default
        aten.impl(op, lambda *args, op=op: op.redispatch(_CPU, *args), "PrivateUse1")
    # The functional form of an operator would otherwise be composed from its `out` form.
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and name[6:] not in _METADATA_ONLY and _has_own_kernel(name):
            packet, _, overload = name[6:].partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                aten.impl(op, lambda *args, op=op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
    for op in (torch.ops.c10d.allreduce_.default, torch.ops.c10d.broadcast_.default):
        c10d.impl(
            op, lambda own, *rest, op=op: (own, op.redispatch(_CPU, list(map(_to_host, own)), *rest)[1]), "PrivateUse1"
        )


def _has_own_kernel(name):
    return name.startswith(
        ("aten::copy_", "aten::arange", "aten::linspace", "aten::_foreach_norm.Scalar")
    ) or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
