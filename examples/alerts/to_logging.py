"""Findings go through the logger `probe`. A handler has each as the record's attribute `finding`."""

import logging

from job import train

import probe

handler = logging.FileHandler("findings.log")
handler.addFilter(lambda record: hasattr(record, "finding"))
logging.getLogger("probe").addHandler(handler)

with probe.attach("probe-runs/alerts", level="auto"):
    train()
