"""Turns each error and warning into an alert of Weights & Biases."""

import wandb
from job import train

import probe


def alert(finding):
    if finding.severity != "info":
        level = "ERROR" if finding.severity == "error" else "WARN"
        run.alert(title=f"{finding.kind} at step {finding.step}", text=finding.message, level=level)


with wandb.init(project="probe-example") as run, probe.attach("probe-runs/alerts", level="auto", on_finding=alert):
    train()
