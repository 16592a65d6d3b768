"""Reads both runs and pairs their tensors, whatever their names and parallel layouts."""
