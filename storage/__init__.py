"""The stored form of a run: its tables, its manifests, and the code that writes and reads them.

This package is internal. docs/format.md is the reference for what is on disk.
"""
