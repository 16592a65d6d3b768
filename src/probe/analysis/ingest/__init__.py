"""Turns a rank's tables into the compact updates that the engine takes in."""
