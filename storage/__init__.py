"""Internal: the stored form of a run. docs/format.md is its reference."""
