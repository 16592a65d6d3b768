"""Ascend. `make test-ascend` runs these on real NPUs, and `make test-ascend-double` with the stand-in for torch_npu.

They have a process of their own, since a device can't be taken out of torch again.
"""

import torch_npu  # noqa: F401
from recording import new_folder, record  # noqa: F401
