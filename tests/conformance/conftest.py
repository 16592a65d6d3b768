"""The pinned packages are in a folder of their own, which `make test-conformance` fills."""

import sys

import pytest
from harness import PACKAGES

if not PACKAGES.is_dir():
    raise pytest.UsageError(f"{PACKAGES} is missing. Run `make test-conformance`, which installs it.")
sys.path.append(str(PACKAGES))
