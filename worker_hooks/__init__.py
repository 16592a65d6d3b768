"""Internal: watches one process."""
