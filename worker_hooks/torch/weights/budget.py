"""Keeps the reading of weights to a small share of a process's time, and its log to a steady rate."""

import time

# A trainer and a rollout worker that take turns then lose under 1% together.
SHARE = 0.004
BYTES_PER_S = 1000
# What may be saved up, so that a short job is checked at every sync however quick its steps are.
SAVINGS_S = 1.0
SAVINGS_BYTES = 64e6
BYTES_PER_ENTRY = 200
BYTES_PER_TENSOR = 48


class _TokenBucket:
    def __init__(self, rate: float, capacity: float) -> None:
        self.tokens = self._capacity = capacity
        self._rate = rate
        self._at_s = time.monotonic()

    def is_fuller_than(self, share: float) -> bool:
        now_s = time.monotonic()
        self.tokens = min(self._capacity, self.tokens + (now_s - self._at_s) * self._rate)
        self._at_s = now_s
        return self.tokens > share * self._capacity


class Budget:
    """A reading at a likely sync may use all that is saved. Any other leaves half."""

    def __init__(self) -> None:
        self._seconds = _TokenBucket(SHARE, SAVINGS_S)
        self._bytes = _TokenBucket(BYTES_PER_S, SAVINGS_BYTES)

    def allows(self, *, is_likely_sync: bool) -> bool:
        share = 0 if is_likely_sync else 0.5
        return self._seconds.is_fuller_than(share) and self._bytes.is_fuller_than(share)

    def spend(self, seconds: float, num_tensors: int) -> None:
        self._seconds.tokens -= seconds
        self._bytes.tokens -= BYTES_PER_ENTRY + BYTES_PER_TENSOR * num_tensors
