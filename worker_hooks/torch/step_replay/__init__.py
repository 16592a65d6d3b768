"""Runs a step that has gone wrong again, in place and before its update, to find the operator and the cause."""
