"""How a job tells its losses to the test: one line for each rank, with every bit of them."""

import os
import re


def print_losses(losses, rank=0):
    """One write, so that the lines of two ranks never mix. On Ray the driver calls this, since only it is heard."""
    values = " ".join(float(loss).hex() for loss in losses)
    os.write(1, f"\nlosses of rank {rank}: {values}\n".encode())


def read_losses(output):
    lines = re.findall(r"^losses of rank (\d+): (.*)$", output, re.MULTILINE)
    return {int(rank): values.split() for rank, values in lines}
