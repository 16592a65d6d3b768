"""Imports a training stack once, and then forks each job's ranks, which torchrun would make import it again.

Its arguments are the modules. It reads a job from each line of its input, and answers with the ranks' exit codes.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import time


def serve(answers):
    """Returns only in a rank, with its job and its number."""
    for line in sys.stdin:
        job = json.loads(line)
        children = []
        for rank in range(job["ranks"]):
            child = os.fork()
            if child == 0:
                return job, rank
            children.append(child)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(codes), file=answers, flush=True)
    os._exit(0)


def become_rank(job, rank):
    os.chdir(job["folder"])
    log = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(job["ranks"])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(job["port"]))
    sys.argv = job["argv"]
    sys.path[0] = os.path.dirname(sys.argv[0])


if __name__ == "__main__":
    # What the imports print must not pass for an answer.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for module in sys.argv[1:]:
            importlib.import_module(module)
        sys.stdout.flush()
        gc.freeze()
        become_rank(*serve(answers))
    # At the top level, so that the rank ends as a script does.
    runpy.run_path(sys.argv[0], run_name="__main__")
    # A thread of gloo's may still be freeing its last tensors. If Python ends first, even a bare job aborts.
    time.sleep(0.5)
