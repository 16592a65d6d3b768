"""What a process can tell of the Ray that it runs in."""

import sys

import ray

from probe.worker_hooks.output.rank_output import RayContext


def current_ray_context() -> RayContext | None:
    """None unless this process is a Ray worker."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return None
    job_name = f"{context.worker.node.session_name} {context.get_job_id()}"
    return RayContext(job_name, not _is_ray_train())


def temp_folder() -> str:
    """Ray's own, on this host."""
    return ray.get_runtime_context().worker.node.get_temp_dir_path()


def _is_ray_train() -> bool:
    """Ray Train has one worker group at a time, and starts that again after a failure."""
    train = sys.modules.get("ray.train")
    try:
        return train is not None and train.get_context().get_world_rank() is not None
    except RuntimeError:
        return False
