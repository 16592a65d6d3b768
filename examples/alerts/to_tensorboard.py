"""Writes the loss, the gradient norm and the findings while the job runs. See them with: tensorboard --logdir logs"""

from job import train

import probe

with probe.attach("probe-runs/alerts", level="auto", tensorboard="logs"):
    train()
