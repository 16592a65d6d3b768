"""The private torch APIs that the adapter calls, but for those of `redispatch.py`.

Private attributes of modules and tensors are read where needed.
"""

import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from probe.worker_hooks.own_code import calls_the_job
from probe.worker_hooks.torch import versions

F = TypeVar("F", bound=Callable[..., Any])
_MAX_FRAMES_TO_CALLER = 16

versions.check()
try:
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._compile import _disable_dynamo
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.utils import _python_dispatch

    TorchDispatchMode = _python_dispatch.TorchDispatchMode
    graph_task_id = torch._C._current_graph_task_id
    current_node = torch._C._current_autograd_node
    sequence_number = torch._C._autograd._get_sequence_nr
    tracing_state = torch._C._get_tracing_state
    is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
    is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
    functorch_level = torch._C._functorch.maybe_current_level
    is_functional_wrapper = torch._is_functional_tensor
    queue_after_backward = torch.autograd.Variable._execution_engine.queue_callback
    # The older one makes a lazily cloned tensor take its copy.
    data_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
    # torch_npu's `transfer_to_npu` makes `Tensor.is_cuda` true on an NPU, and replaces `torch.Generator`.
    is_cuda = vars(torch._C.TensorBase)["is_cuda"].__get__
    Generator = torch._C.Generator
    without_torch_function = torch._C.DisableTorchFunction
    without_autocast = torch._C._DisableAutocast
    has_function_modes = torch._C._is_torch_function_mode_enabled
    is_any_autocast_enabled = torch._C._is_any_autocast_enabled
    BatchNorm = torch.nn.modules.batchnorm._BatchNorm
    Dropout = torch.nn.modules.dropout._DropoutNd
    TOTAL_NORM = torch.nn.utils.clip_grad._get_total_norm
    CLIP_BY_NORM = torch.nn.utils.clip_grad._clip_grads_with_norm_
    # Functions to patch, each as its owner and its name.
    RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
    NEW_GROUP = (dist.distributed_c10d, "_new_process_group_helper")
    PROFILER_SWITCHES = [(torch.autograd.profiler, f"_run_on_profiler_{end}") for end in ("start", "stop")]
    FUNCTION_BASE = torch.autograd.function._SingleLevelFunction
    FUTURE_WAIT = (torch._C.Future, "wait")
    START_COALESCING = (dist.ProcessGroup, "_start_coalescing")
    END_COALESCING = (dist.ProcessGroup, "_end_coalescing")
    for _owner, _name in (RUN_BACKWARD, NEW_GROUP, START_COALESCING, END_COALESCING, *PROFILER_SWITCHES):
        getattr(_owner, _name)
except (ImportError, AttributeError) as error:
    raise versions.unsupported(str(error)) from None

_Key = torch._C.DispatchKey
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
_ModeKey = torch._C._TorchDispatchModeKey
_FAKE_MODES = (_ModeKey.FAKE, _ModeKey.PROXY, _ModeKey.FUNCTIONAL)
# What older versions lack.
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
CAN_CALL_REPLACED_KERNELS = hasattr(torch.library, "get_kernel")
COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")

__all__ = ["FakeTensor"]


class _Hidden(threading.local):
    from_profiler = False


_hidden = _Hidden()
_AS_IT_IS = nullcontext()


def never_compiled(function: F) -> F:
    """Dynamo starts no graph in this function, or in anything that it calls."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def transparent(function: F) -> F:
    """Dynamo starts no graph in this wrapper, but may in the code that it wraps."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
    return function


def never_traced(function: F) -> F:
    """For a hook that Dynamo may reach while tracing, and that must then run for real."""
    return _disable_dynamo(hidden_from_modes(function))  # type: ignore[return-value]


def hidden_from_modes(hook: F) -> F:
    """For a hook that calls none of the job's code. A torch function mode would see each attribute that it reads."""

    @functools.wraps(hook)
    def hidden(*args: Any) -> Any:
        if not has_function_modes():
            return hook(*args)
        with without_torch_function():
            return hook(*args)

    return never_compiled(hidden)  # type: ignore[return-value]


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own operators must not reach autograd, a subclass or a mode: selective checkpointing would cache them."""
    with (
        _unprofiled(),
        torch._C._DisableTorchDispatch(),
        without_torch_function(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def _unprofiled() -> AbstractContextManager[None]:
    return _hidden_from_profiler() if is_profiling() and not _hidden.from_profiler else _AS_IT_IS


@contextmanager
def _hidden_from_profiler() -> Iterator[None]:
    try:
        _hidden.from_profiler = True
        torch._C._autograd._enable_record_function(False)
        yield
    finally:
        _hidden.from_profiler = False
        torch._C._autograd._enable_record_function(True)


def is_in_backward() -> bool:
    return graph_task_id() != -1


def bound_apply(function_type: Any) -> Callable[..., Any]:
    """The native end of a `Function`'s `apply`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function_type)


def is_cuda_initialized() -> bool:
    """After `transfer_to_npu`, the public function tells of the NPU."""
    return torch.cuda._initialized and torch.cuda.is_initialized()


def cuda_stream_handle(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def is_capturing_cuda_graph() -> bool:
    return torch._C._cuda_isCurrentStreamCapturing()


def num_compiled_graphs() -> int:
    """How many graphs Dynamo has made in this process. It doesn't import Dynamo."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters.get("stats", {}).get("unique_graphs", 0)


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_being_traced() -> bool:
    """Whether operators run on fake tensors, or into a graph."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(torch._C._get_dispatch_mode(key) is not None for key in _FAKE_MODES)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_capturing_any_graph() -> bool:
    """On this thread's stream, of a GPU or an NPU."""
    npu = getattr(torch, "npu", None)
    if npu and npu.is_initialized():
        return npu.is_current_stream_capturing()
    return is_cuda_initialized() and is_capturing_cuda_graph()


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It doesn't import Dynamo."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def outside_compiled_code(function: F) -> F:
    """Dynamo leaves it alone, though not the compiled functions that it calls."""
    return _disable_dynamo(function) if "torch._dynamo" in sys.modules else function  # type: ignore[return-value]


def compile_stance(stance: str) -> AbstractContextManager[Any]:
    """It doesn't import Dynamo."""
    return torch.compiler.set_stance(stance) if "torch._dynamo" in sys.modules else nullcontext()


def compiled_like(wrapper: torch.nn.Module, module: torch.nn.Module) -> Callable[..., Any] | None:
    """Calls `module` with the graphs that `wrapper` has for it. None unless `torch.compile` has made `wrapper`."""
    if "_orig_mod" not in wrapper._modules:
        return None
    if wrapper._orig_mod is module:
        return wrapper

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    return wrapper.dynamo_ctx(call)  # type: ignore[operator]


def may_use_cuda_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules and is_cuda_initialized()


def saved_tensor(node: Any, name: str) -> torch.Tensor | None:
    """What an autograd node has saved, unless it takes a hook to unpack it, which could start a recompute."""
    try:
        saved = getattr(node, f"_raw_saved_{name}")
    except RuntimeError:  # an earlier backward pass has freed it
        return None
    return _without_unpacking(saved)


def is_compiled_node(node: Any) -> bool:
    """Whether it stands for a whole graph of AOTAutograd's."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def saved_by_compiled(node: Any) -> list[torch.Tensor | None]:
    """As `saved_tensor`, for all tensors of such a node."""
    try:
        saved = node._raw_saved_tensors
    except RuntimeError:
        return []
    return [*map(_without_unpacking, saved), *getattr(node, "_tensors_no_vc_check", ())]


def _without_unpacking(saved: Any) -> torch.Tensor | None:
    if getattr(saved, "unpack_hook", True) is not None:
        return None
    return saved.data


def output_shape(node: Any, index: int) -> tuple[int, ...] | None:
    """Of one result of the operator behind an autograd node. None for a nested tensor."""
    metadata = node._input_metadata[index]
    return None if metadata.is_nested_tensor else tuple(metadata.shape)


def has_unscaled(scaler: Any) -> bool:
    """Whether a loss scaler has unscaled any optimizer's gradients since its last `update`."""
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


@contextmanager
def without_modes() -> Iterator[None]:
    """Without the job's dispatch modes and profiler. Tensor subclasses and default devices work again, in any hook."""
    with _unprofiled(), _python_dispatch._disable_current_modes(), torch._C._EnableTorchFunction():
        yield


def push_mode_at_bottom(mode: Any) -> None:
    """Below the job's own dispatch modes, so that it sees only the operators that really run.

    Entering the mode would also set flags for the whole process, by which compilers choose other code.
    """
    with _modes_above(None):
        _python_dispatch._push_mode(mode)


def remove_mode(mode: Any) -> bool:
    """Wherever it is in this thread's stack of modes. Returns whether it was there."""
    if mode not in _python_dispatch._get_current_dispatch_mode_stack():
        return False
    with _modes_above(mode):
        _python_dispatch._pop_mode()
    return True


@contextmanager
def _modes_above(mode: Any) -> Iterator[None]:
    """Takes the modes above this one off the stack for a while. With None, all of them."""
    above = []
    while _python_dispatch._get_current_dispatch_mode() is not mode:
        above.append(_python_dispatch._pop_mode())
    try:
        yield
    finally:
        for other in reversed(above):
            _python_dispatch._push_mode(other)


def call_kernel(operator: Any, tensors: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Past the modes, which then see the operators that the kernel calls."""
    keys = functools.reduce(lambda one, other: one | other, map(torch._C._dispatch_keys, tensors))
    return operator.redispatch(keys & _BELOW_BACKEND_SELECT, *args, **kwargs)


def add_kernel(library: torch.library.Library, operator: Any, kernel: Callable[..., Any]) -> None:
    """`kernel(run, args)` sees each call of the operator, from Python or C++, and `run()` carries it out."""

    @calls_the_job
    def run(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operator.redispatch(keys & _BELOW_BACKEND_SELECT, *args, **kwargs)

    @never_compiled
    def at_backend_select(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(functools.partial(run, keys, args, kwargs), args)

    library.impl(operator, at_backend_select, "BackendSelect", with_keyset=True)


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def backend_name(group: Any) -> str:
    """Also of a group that was made without torch.distributed's knowledge."""
    if group in dist.distributed_c10d._world.pg_map:
        return dist.get_backend(group)
    return group.name()


def group_members(group: Any) -> list[int]:
    """Global ranks by group rank. Empty for a group that was made without torch.distributed's knowledge."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group, {})
    return sorted(ranks, key=ranks.__getitem__)


def reduce_op_name(boxed: Any) -> str | None:
    """Older versions of torch tell a kernel nothing of it. Then only a call from `torch.distributed` shows it."""
    if hasattr(boxed, "op"):
        return dist.ReduceOp.RedOpType(boxed.op()).name
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    for frame in itertools.islice(frames, _MAX_FRAMES_TO_CALLER):
        if frame.f_code.co_filename == dist.distributed_c10d.__file__ and "op" in frame.f_code.co_varnames:
            given = frame.f_locals.get("op")
            return getattr(getattr(given, "op", given), "name", None)
    return None
