"""What follows from an object that all ranks share is worked out once."""

from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class IdentityCache(dict[K, V], Generic[K, V]):
    """Its keys are ids, which mean nothing in another process, so its pickle is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return IdentityCache, ()
