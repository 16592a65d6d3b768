"""The coordinator's side of the aggregators: it fetches rows from them, and waits for one that is started again."""

import functools
import math
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import ray

from probe.analysis.aggregation import bodies
from probe.analysis.aggregation.pieces import Body, PieceKey
from probe.analysis.ingest.rank_updates import CompressedTables, RankUpdate
from probe.orchestrator.aggregator import STAY_AWAKE_S

# For a new aggregator to start, and for its ranks to send again.
PATIENCE_S = 15.0
MAX_CALLS_IN_FLIGHT = 16
LOST = "some of its rows were lost with their aggregator, and are judged from the files at the end"
_RETRY_S = 0.1


class Aggregators:
    """`hosts` has each one's handle and ranks."""

    def __init__(self, hosts: list[tuple[Any, list[int]]], waker: Any) -> None:
        self._waker = waker
        self._handles = [handle for handle, _ in hosts]
        self._host_of = {rank: index for index, (_, ranks) in enumerate(hosts) for rank in ranks}
        self._called_at_s: dict[int, float] = {}
        # Those that have failed to deliver. They are not waited for again.
        self._lost: set[int] = set()

    @property
    def ranks(self) -> list[int]:
        return list(self._host_of)

    @property
    def has_lost_rows(self) -> bool:
        return bool(self._lost)

    def fetch(self, keys: list[PieceKey]) -> Iterator[tuple[int, bodies.Rows]]:
        by_host: dict[int, list[PieceKey]] = defaultdict(list)
        for key in keys:
            by_host[self._host_of[key[0]]].append(key)
        in_flight: deque[tuple[int, Any]] = deque()
        waiting = deque(by_host)
        while waiting or in_flight:
            while waiting and len(in_flight) < MAX_CALLS_IN_FLIGHT:
                host = waiting.popleft()
                in_flight.append((host, self._awake(host).bodies.remote(by_host[host])))
            host, request = in_flight.popleft()
            for key, body in zip(by_host[host], self._bodies(host, by_host[host], request), strict=True):
                if body is None:
                    yield key[0], bodies.Rows(RankUpdate({}, [], 0), [LOST], None)
                else:
                    yield key[0], bodies.load(body, functools.partial(self._records, key))

    def _bodies(self, host: int, keys: list[PieceKey], request: Any) -> list[Body | None]:
        found: list[Body | None] = [None] * len(keys)
        for _ in self._attempts(host):
            if answer := _answer(request or self._awake(host).bodies.remote(keys)):
                found = pickle.loads(answer)
            if None not in found:
                break
            request = None
        return found

    def _records(self, key: PieceKey, position: int) -> CompressedTables:
        host = self._host_of[key[0]]
        for _ in self._attempts(host):
            if answer := _answer(self._awake(host).records.remote(key)):
                tables: CompressedTables = pickle.loads(answer)[position]
                return tables
        return CompressedTables({})

    def _awake(self, host: int) -> Any:
        """One that has been called a moment ago is still awake."""
        now_s = time.monotonic()
        if now_s - self._called_at_s.get(host, -math.inf) > STAY_AWAKE_S / 2:
            self._waker.wake.remote(host)
        self._called_at_s[host] = now_s
        return self._handles[host]

    def _attempts(self, host: int) -> Iterator[None]:
        """If the loop over them runs to its end, the host counts as lost."""
        deadline_s = time.monotonic() + PATIENCE_S
        yield
        while host not in self._lost and time.monotonic() < deadline_s:
            time.sleep(_RETRY_S)
            yield
        self._lost.add(host)


def _answer(request: Any) -> bytes | None:
    try:
        answer: bytes | None = ray.get(request, timeout=PATIENCE_S)
    except ray.exceptions.RayError:
        return None
    return answer
