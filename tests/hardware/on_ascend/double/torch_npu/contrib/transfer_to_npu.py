"""Importing it lets code that was written for CUDA run on the NPU."""

import torch

from .. import npu


class _Generator(torch.Generator):
    pass


for _name in npu.__all__:
    setattr(torch.cuda, _name, getattr(npu, _name))
torch.cuda.CUDAGraph = npu.NPUGraph
torch.Generator = _Generator
torch.Tensor.is_cuda = torch.Tensor.is_npu
torch.Tensor.cuda = torch.Tensor.npu
torch.nn.Module.cuda = torch.nn.Module.npu
