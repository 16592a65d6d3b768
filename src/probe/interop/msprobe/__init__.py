"""Reads and writes the files of msprobe, Ascend's precision debugger.

A dump has a folder for each step and rank. In it, `dump.json` has an entry with statistics for each call, `stack.json`
has the calls' stacks, and `construct.json` says which module each call was in. `importer` turns a dump into a run,
`exporter` does the reverse, and `config` translates msprobe's `config.json`.
"""
