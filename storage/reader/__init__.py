"""Reads a stored run, whether it has finished, crashed or is still running."""
