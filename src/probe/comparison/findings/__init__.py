"""Turns what a comparison measured into findings."""
