"""Writes a process's weight log: the versions that it trains, and the weights that it computes with."""
