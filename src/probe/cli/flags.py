"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunPath = Annotated[str, Argument(metavar="RUN", help="The folder or URI of a run, or an msprobe dump.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ReadOn = Annotated[str | None, Option(help="A Ray cluster's host:port, to read a large run on.")]
Attempt = Annotated[int | None, Option(help="Which start of a restarted job. By default the latest.")]
Steps = Annotated[str | None, Option(help="As in 3, 4-6, 100- or 'every 10'.")]
Ranks = Annotated[str | None, Option(help="As in 0,4-6.")]
NameMap = Annotated[Path | None, Option(help="A file that maps the run's names to the reference's.")]
Noise = Annotated[str | None, Option(help="A second healthy run, which sets the noise floor.")]

Script = Annotated[str, Argument(metavar="SCRIPT", help="The training script, or with -m a module's name.")]
ScriptArgs = Annotated[list[str] | None, Argument(help="The script's own arguments.")]
IsModule = Annotated[bool, Option("--module", "-m", help="Run SCRIPT as python -m does.")]
Output = Annotated[str | None, Option("--output", "-o", help="A folder or URI for the run.")]
Level = Annotated[str | None, Option(help="auto, step, module (default) or op.")]
Task = Annotated[str | None, Option(help="statistics (default), tensor, overflow, structure, self_check or kernel.")]
Globs = Annotated[list[str] | None, Option(help="A glob on names. May be repeated.")]
Silence = Annotated[list[str] | None, Option(metavar="RULE", help="Leave out a rule's warnings. May be repeated.")]
AsErrors = Annotated[list[str] | None, Option(metavar="RULE", help="Make a rule's warnings errors. May be repeated.")]
KeepSteps = Annotated[int | None, Option(help="Store values of only the last N steps, and those around trouble.")]
FirstStep = Annotated[int | None, Option(help="The number of the first step, for a resumed job.")]
Monitors = Annotated[int | None, Option(metavar="N", help="Take the monitors' series at every N-th step.")]
Webhook = Annotated[str | None, Option(metavar="URL", help="Post each finding there, as JSON or for Slack.")]
TensorBoard = Annotated[str | None, Option(metavar="FOLDER", help="Write curves and findings there, live.")]
Prometheus = Annotated[str | None, Option(metavar="PORT", help="Offer metrics on [HOST:]PORT, or in a .prom file.")]
Framework = Annotated[str | None, Option(help="torch or mindspore. By default the one at hand.")]
Config = Annotated[Path | None, Option(help="A TOML, YAML or JSON file of capture options, or msprobe's config.json.")]
Wait = Annotated[float | None, Option(min=0, help="With --follow: seconds to wait for a start or restart (60).")]
