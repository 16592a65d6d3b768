"""Collectives, P2P and DTensors, in real gloo jobs."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import column, loop, rank, rows, seeded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def mine(size=2):
    return torch.full((size,), rank() + 1.0)


def test_every_collective_with_its_group_and_both_sides(record_ranks):
    def train():
        pair, twin = dist.new_group([1, 2]), dist.new_group([1, 2])
        dist.all_reduce(mine(), dist.ReduceOp.MAX)
        dist.broadcast(mine(), 1)
        dist.reduce(mine(), 2)
        dist.all_gather([torch.empty(2) for _ in range(3)], mine())
        dist.gather(mine(), [torch.empty(2) for _ in range(3)] if rank() == 2 else None, 2)
        dist.scatter(mine(), [mine() * peer for peer in range(3)] if rank() == 0 else None, 0)
        dist.reduce_scatter(torch.empty(2), [mine() for _ in range(3)])
        dist.all_to_all_single(torch.empty(3 * (rank() + 1)), mine(6), [rank() + 1] * 3, [1, 2, 3])
        dist.barrier()
        dist.monitored_barrier()
        if rank() > 0:
            dist.broadcast(mine(), 2, pair)
            dist.all_reduce(mine(), group=twin)
        with torch.inference_mode():
            dist.all_reduce(mine(), dist.ReduceOp.PRODUCT)

    run = record_ranks(train, 3)
    assert run.findings == []
    query = """SELECT op, "group", group_seq, reduce_op, root,
                   (SELECT max(max) FROM records WHERE rank = 2 AND call = c.seq AND role = 'input'),
                   (SELECT max(max) FROM records WHERE rank = 2 AND call = c.seq AND role = 'output')
               FROM collectives c WHERE rank = 2 AND op <> 'new_group' ORDER BY seq"""
    assert rows(run, query) == [
        ("all_reduce", "0", 1, "MAX", None, 3, 3),
        ("broadcast", "0", 2, None, 1, None, 2),
        ("reduce", "0", 3, "SUM", 2, 3, 6),
        ("all_gather", "0", 4, None, None, 3, 3),
        ("gather", "0", 5, None, 2, 3, 3),
        ("scatter", "0", 6, None, 0, None, 2),
        ("reduce_scatter", "0", 7, "SUM", None, 3, 6),
        ("all_to_all", "0", 8, None, None, 3, 3),
        ("barrier", "0", 9, None, None, None, None),
        ("monitored_barrier", "0", 10, None, None, None, None),
        ("broadcast", "1", 1, None, 2, 3, 3),
        ("all_reduce", "2", 1, "SUM", None, 3, 5),
        ("all_reduce", "0", 11, "PRODUCT", None, 3, 6),
    ]
    assert rows(run, 'SELECT "group", members, backend FROM groups WHERE rank = 2 ORDER BY 1') == [
        ("0", [0, 1, 2], "gloo"),
        ("1", [1, 2], "gloo"),
        ("2", [1, 2], "gloo"),
    ]
    assert rows(run, "SELECT input_splits, output_splits FROM collectives WHERE op = 'all_to_all' AND rank = 1") == [
        ([1, 2, 3], [2, 2, 2])
    ]


def test_a_received_buffer_has_the_senders_hash(record_ranks):
    def train():
        other, buffers = 1 - rank(), [torch.zeros(5) for _ in range(4)]
        torch.manual_seed(rank())
        if rank() == 0:
            dist.send(torch.randn(5), 1, tag=7)
            dist.isend(torch.randn(5), 1).wait()
        else:
            dist.recv(buffers[0], 0, tag=7)
            dist.irecv(buffers[1]).wait()
        batch = [dist.P2POp(dist.isend, torch.randn(5), other, tag=3), dist.P2POp(dist.irecv, buffers[2], other, tag=3)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        dist.all_gather_object([None, None], {"rank": rank()})

    run = record_ranks(train, 2)
    query = """SELECT match, count(*), count(DISTINCT hash)
               FROM aligned a JOIN records r ON (r.rank, r.call) = (a.rank, a.seq)
               WHERE op IN ('send', 'recv') GROUP BY 1 ORDER BY 1"""
    pairs = ["0>1 tag 0", "0>1 tag 3", "0>1 tag 7", "1>0 tag 3"]
    assert rows(run, query) == [(f"group 0 {pair} #1", 2, 1) for pair in pairs]
    assert column(run, "SELECT count(*) FROM collectives WHERE op = 'all_gather'") == [4]
    assert run.findings == []


@pytest.mark.parametrize("level", ["step", "op"])
def test_an_async_result_is_read_before_the_job_writes_to_it(record_ranks, level):
    def train():
        for _ in range(30):
            first, second = mine(100_000), mine(100_000)
            dist.all_reduce(first, async_op=True).wait()
            first.zero_()
            dist.all_reduce(second, async_op=True).get_future().wait()
            second.zero_()
            functional.all_reduce(mine(100_000), "sum", dist.group.WORLD).wait().zero_()

    run = record_ranks(train, 2, level=level)
    assert rows(
        run, "SELECT min, max, count(*) FROM records WHERE name = 'all_reduce' AND role = 'output' GROUP BY ALL"
    ) == [(3, 3, 180)]


def test_ddp_gradients_before_and_after_their_reduction(record_ranks):
    run = record_ranks(lambda: loop(nn.parallel.DistributedDataParallel(seeded())) and None, 2)
    query = "SELECT sketch FROM records WHERE step = 2 AND name = 'Net.fc1.weight' AND role = '{}' ORDER BY rank"
    local, applied = (np.array(column(run, query.format(role))) for role in ("local_grad", "grad"))
    assert not np.allclose(local[0], local[1])
    assert np.allclose(applied, local.mean(0), atol=1e-6)
    assert rows(run, "SELECT op, phase FROM collectives WHERE step = 2 AND rank = 0") == [("all_reduce", "backward")]


def test_an_operation_that_nobody_waits_for_lets_its_tensor_go(record_ranks):
    def train():
        tensor = mine()
        work = (dist.isend if rank() == 0 else dist.irecv)(tensor, 1 - rank())
        dist.barrier()
        reference = weakref.ref(tensor)
        del tensor, work
        loop(nn.parallel.DistributedDataParallel(seeded()))
        gc.collect()
        return reference() is None

    assert record_ranks(train, 2).results == [True, True]


class Sink(nn.Module):
    def forward(self, x):
        return None


def test_the_shards_of_a_dtensor_add_up_to_the_whole(record_ranks):
    def train():
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
        from torch.distributed.tensor.placement_types import _StridedShard

        line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        torch.manual_seed(0)
        whole, sink = torch.randn(12, 5), Sink()
        sink(whole)
        for mesh, placements in (
            (line, [Shard(0)]),
            (line, [Shard(1)]),  # 2, 2, 1 and 0 columns
            (square, [Shard(0), Shard(1)]),
            (square, [Shard(1), Shard(1)]),
            (square, [_StridedShard(0, split_factor=2), Shard(0)]),
            (square, [_StridedShard(0, split_factor=3), Shard(1)]),
        ):
            sink(distribute_tensor(whole, mesh, placements, src_data_rank=None))
        sink(DTensor.from_local(whole / 4, line, [Partial()]))
        sink(distribute_tensor(whole, square, [Replicate(), Shard(0)], src_data_rank=None))

    run = record_ranks(train, 4)
    assert column(run, "SELECT DISTINCT op FROM collectives") == ["new_group"]
    by_rank = [
        rows(run, f"SELECT hash, sketch, global_positions FROM records WHERE rank = {member} ORDER BY seq")
        for member in range(4)
    ]
    (whole_hash, whole_sketch, is_global), *_ = by_rank[0]
    assert not is_global
    for index, parts in enumerate(list(zip(*by_rank, strict=True))[1:8]):
        assert all(part[2] for part in parts)
        assert np.allclose(np.sum([part[1] for part in parts], 0), whole_sketch, atol=1e-5), index
        assert (sum(part[0] for part in parts) % 2**64 == whole_hash) == (index < 6), index
    query = """SELECT mesh_shape, mesh_axes, mesh_ranks, placements, global_shape, "offset", shape
               FROM placements JOIN records r USING (rank, placement) WHERE rank = 3 ORDER BY r.seq"""
    found = rows(run, query)
    assert found[1] == ([4], None, [0, 1, 2, 3], ["Shard(1)"], [12, 5], [0, 5], [12, 0])
    assert found[4] == ([2, 2], ["dp", "tp"], [0, 1, 2, 3], ["StridedShard(0, 2)", "Shard(0)"], [12, 5], [9, 0], [3, 5])
    assert [row[3] for row in found[6:]] == [["Partial(sum)"], ["Replicate", "Shard(0)"]]


def test_a_row_parallel_output_is_read_once_it_is_complete(record_ranks):
    def train():
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        model = parallelize_module(
            seeded(), init_device_mesh("cpu", (2,)), {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
        )
        return [model(torch.full((3, 8), float(value))).max().item() for value in range(20)]

    run = record_ranks(train, 2)
    query = "SELECT max FROM records WHERE name = 'Net.fc2' AND role = 'output' AND rank = 1 ORDER BY seq"
    assert column(run, query) == run.results[1]
