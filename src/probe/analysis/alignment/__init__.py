"""Relates the ranks to each other: which steps and collective calls belong together, and who waits for whom."""
