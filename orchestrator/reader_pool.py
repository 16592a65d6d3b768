"""Actors that read a stored run, on the nodes of a Ray cluster that can see it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import ray

from probe.orchestrator import cluster, placement
from probe.orchestrator.worker_group import last_line
from probe.storage import layout
from probe.storage.remote.stores import Store
from probe.utils.errors import ProbeError
from probe.utils.workers import Holder

MAX_READERS = 128
# A job may be training on the same cores.
CORES_PER_READER = 2
ASK_TIMEOUT_S = 60.0


class ReaderPool:
    """The actors reserve nothing, so they start on a cluster that is full."""

    def __init__(self, nodes: list[str]) -> None:
        self.size = len(nodes)
        self._nodes = nodes

    def start(self, index: int) -> "_Actor":
        return _Actor(ray.remote(Holder).options(**placement.on_node(self._nodes[index])).remote())


class _Actor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        return functools.partial(_result, self._handle.call.remote(method, args))

    def close(self) -> None:
        ray.kill(self._handle)


def _result(request: Any) -> Any:
    try:
        return ray.get(request)
    except ray.exceptions.RayActorError as error:
        raise ProbeError(f"an actor that read the run is lost: {last_line(error)}. Try again.") from None


@contextlib.contextmanager
def on_cluster(address: str, store: Store) -> Iterator[ReaderPool]:
    with cluster.connected(address, None):
        cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        nodes = _nodes_that_see(store, list(cores))
        by_node = [[node] * max(1, int(cores[node]) // CORES_PER_READER) for node in nodes]
        in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_node)))
        yield ReaderPool(list(itertools.islice(in_turns, MAX_READERS)))


def _nodes_that_see(store: Store, nodes: list[str]) -> list[str]:
    header = _header(store)
    task = ray.remote(_header)
    requests = {task.options(max_retries=0, **placement.on_node(node)).remote(store): node for node in nodes}
    answered, _ = ray.wait(list(requests), num_returns=len(requests), timeout=ASK_TIMEOUT_S)
    found = []
    problem = "none has answered"
    for request in answered:
        try:
            problem = "another run is there"
            if ray.get(request) == header:
                found.append(requests[request])
        except ray.exceptions.RayError as error:
            problem = last_line(error)
    if not found:
        raise ProbeError(
            f"no node of the cluster can read {store} ({problem}). "
            "Put the run on shared storage and install rankprobe on the nodes, or leave --address out."
        )
    return found


def _header(store: Store) -> bytes:
    return store.read(layout.MANIFEST, 1 << 20)
