"""Reduces the healthy steps of a large world to a few numbers for each rank, and fetches the rows of the others."""
