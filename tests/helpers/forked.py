"""Real multi-process jobs under `probe.attach`, forked from a process that has already imported torch.

Their back end is gloo. With a `manner` it is the double of a device's, or NCCL on a real GPU.
"""

import contextlib
import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import device_double
import real_gpu
from ray import cloudpickle
from recording import events_of

import probe

# Inductor asks for a GPU as it is imported. If CUDA itself answered, no forked rank could use one.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "functorch.compile",
    "torch._dynamo.compiled_autograd",
    "torch._dynamo.testing",
    "torch._inductor.compile_fx",
    "torch.export._trace",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "torch.profiler._cupti_monitor",
    "pytest",
    "pandas",
    "pyarrow.dataset",
    "ray.cloudpickle",
    "probe._attach",
    "probe.orchestrator.ray_context",
    "probe.worker_hooks.torch.adapter",
]
_CONTEXT.set_forkserver_preload(_PRELOADED)
PATIENCE_S = 90
_POLL_S = 0.1
# Once a job is known to be stuck, its other ranks get this long to end, or to tell where they stand.
_GRACE_S = 1.5


def also_preload(name):
    """Call it before the first job."""
    _CONTEXT.set_forkserver_preload([*_PRELOADED, name])


def _rank_main(pickled, rank, num_ranks, folder, output, manner, timeout_s, pickled_options):
    # `attach` looks through all objects for optimizers, which would copy all the memory that the ranks share.
    gc.freeze()
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout_s)
    backend = "gloo"
    if manner == real_gpu.MANNER:
        backend = real_gpu.install(rank)
    elif manner and num_ranks:
        backend = device_double.install(manner)
    if num_ranks:
        dist.init_process_group(backend, f"file://{folder}/store", timeout, num_ranks, rank)
        _await_peers(dist.FileStore(f"{folder}/connected", -1), rank, num_ranks)
    try:
        with (
            probe.attach(output, **{"live": False} | pickle.loads(pickled_options))
            if output
            else contextlib.nullcontext()
        ):
            result = pickle.loads(pickled)()
    except Exception as error:
        result = error
        traceback.print_exc()
    Path(folder, f"{rank}.pickle").write_bytes(cloudpickle.dumps(result))


def _await_peers(store, rank, num_ranks):
    """A rank that leaves its group at once would fail a peer that still connects. A barrier would count as a call."""
    store.set(str(rank), "")
    store.wait([str(peer) for peer in range(num_ranks)])


@contextlib.contextmanager
def started_ranks(train_fn, num_ranks, output, *, manner=None, timeout_s=PATIENCE_S, **capture):
    """The ranks' processes, and the files that their results go to. Leaving kills them."""
    if manner in device_double.MANNERS:
        device_double.build()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (num_ranks, folder, output, manner, timeout_s, cloudpickle.dumps(capture))
        pickled = cloudpickle.dumps(train_fn)
        ranks = range(num_ranks or 1)
        processes = [_CONTEXT.Process(target=_rank_main, args=(pickled, rank, *arguments)) for rank in ranks]
        try:
            for process in processes:
                process.start()
            yield processes, [Path(folder, f"{rank}.pickle") for rank in ranks]
        finally:
            _kill(processes)


def _kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def run_ranks(train_fn, num_ranks, output=None, *, may_fail=False, manner=None, **capture):
    """The ranks' results. With `may_fail`, a job that is stuck is killed, as a person would.

    With `num_ranks` None, one process runs, and has no process group.
    """
    with started_ranks(train_fn, num_ranks, output, manner=manner, **capture) as (processes, paths):
        _wait(processes, output if may_fail else None)
        _kill(processes)
        results = [pickle.loads(path.read_bytes()) if path.exists() else RuntimeError("no result") for path in paths]
    if not may_fail:
        for result in results:
            if isinstance(result, Exception):
                raise result
    return results


def _wait(processes, watched):
    """Until all ranks have ended, or the run in `watched` shows that they never will."""
    deadline = time.monotonic() + PATIENCE_S
    seen = judged = give_up_at = None
    while alive := {rank: process.sentinel for rank, process in enumerate(processes) if process.is_alive()}:
        assert time.monotonic() < deadline, "the job neither ended nor was found stuck"
        if multiprocessing.connection.wait(alive.values(), _POLL_S) or not watched:
            continue
        previous = seen
        seen = (alive, _journal_bytes(watched))
        # Judging costs as much as a small job, so it waits for a pause in the writing.
        if seen == previous and seen != judged and Path(watched, "manifest.json").exists():
            judged = seen
            run = probe.open(watched)
            if not _is_stuck(run):
                give_up_at = None
            elif alive.keys() <= _stalled_ranks(run):
                return
            elif give_up_at is None:
                give_up_at = time.monotonic() + _GRACE_S
        if give_up_at is not None and time.monotonic() > give_up_at:
            return


def _journal_bytes(output):
    total = 0
    for path in Path(output).glob("journal/*/*/*/*"):
        with contextlib.suppress(FileNotFoundError):  # it has just become Parquet
            total += path.stat().st_size
    return total


def _is_stuck(run):
    errors = {finding.kind for finding in run.findings if finding.severity == "error"}
    return bool(errors & {"hang", "collective_mismatch", "crash"})


def _stalled_ranks(run):
    last_kinds = {event["rank"]: event["kind"] for event in events_of(run)}
    return {rank for rank, kind in last_kinds.items() if kind == "stall"}
