"""Posts each finding to the URL in ALERT_URL. One at hooks.slack.com gets Slack's format."""

import os

from job import train

import probe

with probe.attach("probe-runs/alerts", level="auto", webhook=os.environ["ALERT_URL"]):
    train()
