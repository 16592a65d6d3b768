"""What the engine knows of a world: its ranks, their steps, records and collective calls."""
