"""Real multi-process gloo jobs under `probe.attach`, forked from a process that has already imported torch."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

from ray import cloudpickle

import probe

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "transformers.models.llama.modeling_llama",
        "pandas",
        "pyarrow.dataset",
        "ray.cloudpickle",
        "probe._attach",
        "probe.worker_hooks.torch.adapter",
    ]
)
PATIENCE_S = 90


def _rank_main(pickled, rank, num_ranks, folder, output, capture):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE_S)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, num_ranks, rank)
    try:
        with probe.attach(output, **capture) if output else contextlib.nullcontext():
            result = pickle.loads(pickled)()
    except Exception as error:
        result = error
        traceback.print_exc()
    Path(folder, f"{rank}.pickle").write_bytes(cloudpickle.dumps(result))


def run_ranks(train_fn, num_ranks, output=None, *, may_fail=False, **capture):
    """The ranks' results. With `may_fail`, a job that is stuck is killed, as a person would."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (num_ranks, folder, output, capture)
        pickled = cloudpickle.dumps(train_fn)
        processes = [_CONTEXT.Process(target=_rank_main, args=(pickled, rank, *arguments)) for rank in range(num_ranks)]
        try:
            for process in processes:
                process.start()
            _wait(processes, output if may_fail else None)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
        paths = [Path(folder, f"{rank}.pickle") for rank in range(num_ranks)]
        results = [pickle.loads(path.read_bytes()) if path.exists() else RuntimeError("no result") for path in paths]
    if not may_fail:
        for result in results:
            if isinstance(result, Exception):
                raise result
    return results


def _wait(processes, watched):
    deadline, times_stuck = time.monotonic() + PATIENCE_S, 0
    while alive := [process.sentinel for process in processes if process.is_alive()]:
        assert time.monotonic() < deadline, "the job neither ended nor was found stuck"
        if not multiprocessing.connection.wait(alive, 0.7) and watched and Path(watched, "manifest.json").exists():
            kinds = {each.kind for each in probe.open(watched).findings if each.severity == "error"}
            times_stuck = times_stuck + 1 if kinds & {"hang", "collective_mismatch", "crash"} else 0
            if times_stuck == 2:
                return
