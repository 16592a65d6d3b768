"""Compares two checkpoints, tensor by tensor and a chunk at a time. `verdict.compare` is the entry point."""
