"""Matches the weights that processes compute with against the versions that trainers have held, across worlds."""
