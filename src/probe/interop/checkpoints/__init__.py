"""Reads checkpoints with no framework, a piece at a time, and runs none of their code. `folders.open` is the entry."""
