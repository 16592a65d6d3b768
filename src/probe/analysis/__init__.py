"""Internal. The engine that feeds the checks: the same code serves a live run and a stored one."""
