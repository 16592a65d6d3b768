"""Observers of the training loop. Each journals the signs of one kind of silent error, for `checks/silent/`."""
