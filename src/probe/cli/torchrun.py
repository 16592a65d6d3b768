"""torchrun's flags, so that `probe run` can take its place on a command line."""

import os
from typing import Annotated, Any

from typer import Option

from probe.utils import limits
from probe.utils.errors import OptionError
from probe.utils.logs import get_logger

logger = get_logger(__name__)

DEFAULT_NUM_RANKS = 8
# Ray brings the ranks together, and their output is always both shown and stored.
_WITHOUT_EFFECT = ["master-addr", "master-port", "local-addr", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"]
_WITHOUT_EFFECT += ["monitor-interval", "start-method", "role", "log-dir", "redirects", "tee", "local-ranks-filter"]


def _option(*names: str, **settings: Any) -> Any:
    """torchrun takes underscores too."""
    spellings = []
    for name in names:
        spellings.append(f"--{name}")
        if "-" in name:
            spellings.append(f"--{name.replace('-', '_')}")
    return Option(*spellings, **settings)


NumPerNode = Annotated[str | None, _option("nproc-per-node", help="As torchrun's: a number, gpu, cpu or auto.")]
NumNodes = Annotated[str | None, _option("nnodes", help="As torchrun's. Several need a Ray cluster.")]
NodeRank = Annotated[int, _option("node-rank", hidden=True)]
MaxRestarts = Annotated[int, _option("max-restarts", hidden=True)]
Standalone = Annotated[bool, _option("standalone", hidden=True)]
WithoutEffect = Annotated[list[str] | None, _option(*_WITHOUT_EFFECT, hidden=True)]


def num_ranks(given: int | None, per_node: str | None, num_nodes: str | None, address: str | None) -> int:
    """From -n, or from --nproc-per-node and --nnodes."""
    if per_node is None and num_nodes is None:
        return DEFAULT_NUM_RANKS if given is None else given
    if given is not None:
        raise OptionError("-n and --nproc-per-node or --nnodes both set the number of ranks. Give one of them.")
    node_count = _num_nodes(num_nodes or "1")
    if node_count > 1 and not (address or os.environ.get("RAY_ADDRESS")):
        raise OptionError("several nodes need a Ray cluster. Give its --address, or keep torchrun and add -m probe.")
    return node_count * _num_per_node(per_node or "1")


def check_unsupported(node_rank: int, max_restarts: int, without_effect: list[str] | None) -> None:
    """Refuses the flags that would be wrong to ignore, and warns of those that are only needless."""
    if node_rank:
        raise OptionError("probe run starts all ranks from one node. Run it once, or keep torchrun and add -m probe.")
    if max_restarts:
        raise OptionError(
            "probe run never restarts a job. Leave --max-restarts out, or keep torchrun and add -m probe."
        )
    if without_effect:
        logger.warning("torchrun's flags for the rendezvous and the logs have no effect here")


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= limits.MAX_DIGITS


def _num_nodes(text: str) -> int:
    """torchrun also takes MIN:MAX, which is fine here if both are equal."""
    smallest, *others = text.split(":")
    if not _is_number(smallest) or any(other != smallest for other in others):
        raise OptionError(f"--nnodes can't be {text!r:.80}. Give one number: the job is not elastic.")
    return int(smallest)


def _num_per_node(text: str) -> int:
    if _is_number(text):
        return int(text)
    if text not in ("gpu", "npu", "cpu", "auto"):
        raise OptionError(f"--nproc-per-node can't be {text!r:.80}. Give a number, gpu, cpu or auto.")
    from probe.worker_hooks import framework

    num_devices = 0
    if text != "cpu" and framework.in_use() == "torch":
        num_devices = framework.load("torch", "distributed").num_devices()
    if not num_devices and text in ("gpu", "npu"):
        raise OptionError(f"--nproc-per-node is {text}, and torch finds none on this host. Give a number.")
    return num_devices or os.cpu_count() or 1
