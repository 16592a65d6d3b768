"""HCCL, made of gloo. As in torch_npu, some functions call the back end without the dispatcher."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from .device import _to_host

_Gloo = dist.ProcessGroupGloo
# Python's side of a back end would otherwise be forgotten, and with it the class.
_backends = []


def _finished():
    future = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future)


class ProcessGroupHCCL(_Gloo):
    def __init__(self, *args):
        super().__init__(*args)
        _backends.append(self)

    def allgather(self, outputs, inputs):
        return _Gloo.allgather(self, *tree_map(_to_host, (outputs, inputs)))

    def gather(self, outputs, inputs, opts):
        return _Gloo.gather(self, *tree_map(_to_host, (outputs, inputs)), opts)

    def batch_isend_irecv(self, op_types, tensors, peers):
        starts = {"isend": self.send, "irecv": self.recv}
        calls = zip(op_types, map(_to_host, tensors), peers, strict=True)
        for work in [starts[op_type]([tensor], peer, 0) for op_type, tensor, peer in calls]:
            work.wait()
        return _finished()

    def all_gather_into_tensor_uneven(self, output, input, output_split_sizes):
        parts = _to_host(output).zero_().split(output_split_sizes)
        parts[self.rank()].copy_(_to_host(input))
        return self.allreduce([_to_host(output)])

    def reduce_scatter_tensor_uneven(self, output, input, input_split_sizes, opts):
        total = _to_host(input).clone()
        self.allreduce(total, opts.reduceOp).wait()
        _to_host(output).copy_(total.split(input_split_sizes)[self.rank()])
        return _finished()


def _backend(group):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def gather(tensor, gather_list=None, dst=0, group=None):
    outputs = gather_list or [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    _backend(group).allgather([outputs], [tensor]).wait()


def batch_isend_irecv(ops):
    columns = zip(*((op.op.__name__, op.tensor, op.group_peer) for op in ops), strict=True)
    return [_backend(ops[0].group).batch_isend_irecv(*map(list, columns))]


def install():
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["cpu", "npu"])
    dist.gather = gather
    dist.batch_isend_irecv = batch_isend_irecv
