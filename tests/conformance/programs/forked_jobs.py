"""Runs several jobs in a row, on ranks that are forked after the slow imports. To probe, each job is an attempt."""

import gc
import multiprocessing
import os
import tempfile
from collections import defaultdict

import torch
import torch.distributed as dist
from losses import print_losses

_CONTEXT = multiprocessing.get_context("fork")


def run_jobs(jobs):
    """Each job is a function that returns a rank's losses, and its number of ranks. Prints the losses of them all."""
    gc.freeze()
    losses = defaultdict(list)
    for train, num_ranks in jobs:
        for rank, own in _run(train, num_ranks):
            losses[rank] += own
    for rank, own in sorted(losses.items()):
        print_losses(own, rank)


def _run(train, num_ranks):
    results = _CONTEXT.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (train, num_ranks, folder, results)
        processes = [_CONTEXT.Process(target=_rank_main, args=(rank, *arguments)) for rank in range(num_ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    assert not any(process.exitcode for process in processes)
    return [results.get() for _ in processes]


def _rank_main(rank, train, num_ranks, folder, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(num_ranks))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=num_ranks, rank=rank)
    results.put((rank, train()))
