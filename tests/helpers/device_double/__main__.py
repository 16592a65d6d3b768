"""Runs a script whose ranks are forked, with the double in place of gloo as their default back end.

PYTHONPATH=tests/helpers python -m device_double nccl|hccl SCRIPT [ARGUMENT ...]
"""

import runpy
import sys

import torch.distributed as dist

import device_double

_, manner, *sys.argv = sys.argv
init_process_group = dist.init_process_group
dist.init_process_group = lambda _, *args, **kwargs: init_process_group(device_double.install(manner), *args, **kwargs)
device_double.build()
runpy.run_path(sys.argv[0], run_name="__main__")
