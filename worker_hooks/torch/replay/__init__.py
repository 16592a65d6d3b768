"""Runs operators again, for the self-check and for `probe replay`."""
