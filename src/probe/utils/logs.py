"""probe's own messages. They go through the logger `probe`, and from there to standard error."""

import logging
import sys

from probe.utils.formatting import printable


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at that moment, since jobs and launchers replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"probe: {printable(self.format(record))}\n")
            sys.stderr.flush()
        except (AttributeError, OSError, ValueError):
            return  # a closed or missing stderr must not end the training


def get_logger(name: str) -> logging.Logger:
    """The logger of one of probe's modules. Getting it here makes sure that the handler is in place."""
    return logging.getLogger(name)


def _set_up() -> None:
    """Leaves alone what the user has configured before."""
    logger = logging.getLogger("probe")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        # A job's own root handler would show each line a second time.
        logger.propagate = False


_set_up()
