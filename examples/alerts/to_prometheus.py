"""Keeps a file of metrics for the node exporter. With prometheus=9400 they are served on that port.

An alert's rule could be: probe_findings{severity="error"} > 0
"""

from job import train

import probe

with probe.attach("probe-runs/alerts", level="auto", prometheus="probe.prom"):
    train()
