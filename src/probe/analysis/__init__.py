"""Internal. Records in, findings out: the same code serves a live run and a stored one."""
