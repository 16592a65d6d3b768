"""The user's word on how plain tensors are split among the ranks."""

from probe.utils.globs import matches
from probe.worker_hooks.config import Shards
from probe.worker_hooks.framework import Split

# By what is declared, the roles that are split with it.
ROLES = {
    "parameter": ("initial", "parameter", "weight", "updated", "local_grad", "grad", "model_grad", "state", "buffer"),
    "input": ("input", "grad_input"),
    "output": ("output", "grad_output"),
}


class DeclaredShards:
    def __init__(self, declarations: tuple[Shards, ...]) -> None:
        self._declarations = declarations
        self.unmatched = {glob for each in declarations for glob in each.names}

    def by_role(self, kind: str, name: str) -> dict[str, Shards] | None:
        found: dict[str, Shards] = {}
        for each in self._declarations:
            if kind == ("parameter" if each.of == "parameter" else "module"):
                globs = [glob for glob in each.names if matches(glob, name, or_inside=False)]
                self.unmatched.difference_update(globs)
                found = dict.fromkeys(ROLES[each.of] if globs else (), each) | found
        return found or None


def split_of(declared: Shards, rank: int, world_size: int) -> Split:
    parts = declared.parts or max(1, world_size // declared.stride)
    piece = rank // declared.stride % parts
    first = rank - piece * declared.stride
    return Split(declared.dim, piece, range(first, first + parts * declared.stride, declared.stride))
