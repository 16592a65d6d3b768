"""Applies the option `shards`, which declares how plain tensors are split among the ranks."""

from probe.utils.globs import matches
from probe.worker_hooks.config import Shards
from probe.worker_hooks.framework import Split

# By what is declared, the roles that are split with it.
ROLES = {
    "parameter": ("initial", "parameter", "weight", "updated", "local_grad", "grad", "model_grad", "state", "buffer"),
    "input": ("input", "grad_input"),
    "output": ("output", "grad_output"),
}
_SITE_KINDS = {"parameter": "parameter", "input": "module", "output": "module"}


class DeclaredShards:
    """Finds the declarations for a module or parameter. `unmatched` holds the patterns that have matched no name."""

    def __init__(self, declarations: tuple[Shards, ...]) -> None:
        self._declarations = declarations
        self.unmatched: set[str] = set()
        for declared in declarations:
            self.unmatched.update(declared.names)

    def by_role(self, kind: str, name: str) -> dict[str, Shards] | None:
        """For each role of this site, the first declaration that matches. None if none does."""
        by_role: dict[str, Shards] = {}
        for declared in self._declarations:
            if kind != _SITE_KINDS[declared.of]:
                continue
            globs = [glob for glob in declared.names if matches(glob, name, or_inside=False)]
            if not globs:
                continue
            self.unmatched.difference_update(globs)
            for role in ROLES[declared.of]:
                by_role.setdefault(role, declared)
        return by_role or None


def split_of(declared: Shards, rank: int, world_size: int) -> Split:
    """Which piece of a declared tensor this rank holds, and which ranks hold all the pieces."""
    stride = declared.stride
    num_pieces = declared.parts or max(1, world_size // stride)
    piece = rank // stride % num_pieces
    first_rank = rank - piece * stride
    return Split(declared.dim, piece, range(first_rank, first_rank + num_pieces * stride, stride))
