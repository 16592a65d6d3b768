"""Refuses a torch that is too old, or that lacks a private name which the hooks would reach only in mid-training."""

import pkgutil

import torch

from probe.utils.errors import ProbeError

OLDEST = (2, 7)

# By module. tests/unit/test_versions.py finds any that the source uses, and that neither this nor `compat` looks up.
PRIVATE_NAMES = {
    "torch": ("_foreach_norm",),
    "torch._C": (
        "DispatchKey",
        "DispatchKeySet",
        "_DisableFuncTorch",
        "_DisableTorchDispatch",
        "_EnableTorchFunction",
        "_ForceDispatchKeyGuard",
        "_FunctionBase",
        "_RestorePythonTLSSnapshot",
        "_TorchDispatchModeKey",
        "_autograd.SavedTensor",
        "_autograd._enable_record_function",
        "_autograd._unsafe_set_version_counter",
        "_dispatch_get_all_op_names",
        "_dispatch_has_kernel",
        "_dispatch_key_parse",
        "_dispatch_keys",
        "_dispatch_keyset_full_after",
        "_dispatch_tls_local_exclude_set",
        "_dispatch_tls_local_include_set",
        "_get_dispatch_mode",
        "_len_torch_dispatch_stack",
        "_should_allow_numbers_as_tensors",
    ),
    "torch._ops": ("OpOverload",),
    "torch.autograd.profiler": ("_is_profiler_enabled",),
    "torch.cuda": ("_initialized",),
    "torch.distributed.distributed_c10d": ("_get_default_store", "_world.pg_group_ranks", "_world.pg_map"),
    "torch.serialization": ("_open_zipfile_writer",),
    "torch.utils._python_dispatch": (
        "_disable_current_modes",
        "_get_current_dispatch_mode",
        "_get_current_dispatch_mode_stack",
        "_is_in_non_infra_torch_dispatch_mode",
        "_pop_mode",
        "_push_mode",
    ),
    "torch.utils._pytree": ("tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"),
}
# Only a build for CUDA has these.
CUDA_NAMES = {"torch._C": ("_cuda_getCurrentRawStream", "_cuda_getDevice", "_cuda_isCurrentStreamCapturing")}


def check() -> None:
    """Raises ProbeError."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
        raise unsupported("it is too old")
    for names_by_module in (PRIVATE_NAMES, CUDA_NAMES if torch.backends.cuda.is_built() else {}):
        for module, names in names_by_module.items():
            for name in names:
                try:
                    pkgutil.resolve_name(f"{module}:{name}")
                except (ImportError, AttributeError):
                    raise unsupported(f"it has no {module}.{name}") from None


def unsupported(reason: str) -> ProbeError:
    return ProbeError(
        f"probe does not support torch {torch.__version__} ({reason}). "
        f"Install torch {OLDEST[0]}.{OLDEST[1]} or later, built with torch.distributed, or a newer rankprobe."
    )
