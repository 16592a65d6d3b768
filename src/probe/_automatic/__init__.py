"""`PROBE_OUTPUT`: records every Python process that has this variable and trains."""
