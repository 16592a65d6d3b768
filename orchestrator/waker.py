"""Lets aggregators sleep until the coordinator wants rows from them.

An actor that waits for calls looks for signals a hundred times a second, which costs more than an aggregator's work.
"""

import asyncio
from collections import defaultdict

MAX_HOSTS = 100_000


class Waker:
    """The actor that they wait on. Without it they are only slower to answer."""

    def __init__(self) -> None:
        self._wanted: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def wait(self, host: int) -> None:
        """Returns at once if the host has been woken since its last wait."""
        await self._wanted[host].wait()
        self._wanted[host].clear()

    async def wake(self, host: int) -> None:
        self._wanted[host].set()
