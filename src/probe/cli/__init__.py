"""The command line. It exits with 0 if no error was found, 1 if one was, and 2 if it could not run."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from probe.cli import files, jobs, verdicts
from probe.utils.errors import ProbeError
from probe.utils.logs import get_logger

logger = get_logger(__name__)

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": jobs.run,
    "record": jobs.record,
    "check": verdicts.check,
    "compare": verdicts.compare,
    "report": verdicts.report,
    "replay": verdicts.replay,
    "query": files.query,
    "export": files.export,
    "import": files.import_dump,
}
_OWN_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")


def _epilog(examples: str) -> str:
    """The backspace keeps the lines from being filled."""
    lines = [f"  {line.strip()}" for line in examples.strip().splitlines()]
    return "\n".join(["\b", "Examples:", *lines])


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"probe {metadata.version('rankprobe')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """The options that come before a command."""


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Find the rank, step and operation where a distributed training went wrong.\n\n"
        "It exits with 0 if no error was found, 1 if one was, and 2 if it could not run or read no rank.",
        epilog=_epilog("probe run -n 8 -o runs/a train.py\nprobe check runs/a\nprobe report runs/a"),
        callback=_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, command in _COMMANDS.items():
        about, _, examples = (inspect.getdoc(command) or "").partition("\n\nExamples:")
        # What follows a script is the script's.
        settings = {"allow_interspersed_args": command not in (jobs.run, jobs.record)}
        app.command(name, help=about, epilog=_epilog(examples), context_settings=settings)(command)
    return app


def main() -> None:
    """The entry point of `probe` and `python -m probe`."""
    args = sys.argv[1:]
    if args and _implies_record(args[0]):
        args.insert(0, "record")
    if args[:1] != ["record"]:  # a recorded script's stdout stays as it is
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _app()(args, prog_name="probe")
    except ProbeError as error:
        # It may quote a path that is not UTF-8, which a log file could not take.
        logger.error("%s", str(error).encode(errors="backslashreplace").decode())
        sys.exit(2)
    except jobs.RunScript as request:
        run_script = request.run
    except SystemExit:
        _flush()
        raise
    run_script()


def _implies_record(first_argument: str) -> bool:
    """As in `torchrun -m probe train.py`."""
    if first_argument in _OWN_FLAGS:
        return False
    return first_argument.startswith("-") or first_argument.endswith(".py")


def _flush() -> None:
    """A reader such as `head` may have gone, and Python would complain of that as it exits."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
