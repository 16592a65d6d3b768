"""Has torch do, once in the fork server, what takes seconds at a process's first compile or transform."""

import torch
from torch import nn

# Threads would not survive the forks.
torch.set_num_threads(1)
_model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.GELU())
torch.compile(_model, backend="aot_eager")(torch.ones(1, 2))
torch.func.jvp(_model, (torch.ones(1, 2),), (torch.ones(1, 2),))
torch.export.export(_model, (torch.ones(1, 2),)).run_decompositions()
torch.compiler.reset()
torch._dynamo.utils.counters.clear()
del _model
