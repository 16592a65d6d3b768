"""Runs the command line: in this process, which is quick, or as a program."""

import contextlib
import gc
import io
import os
import pty
import socket
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from probe import cli

PROBE = [sys.executable, "-m", "probe"]


class Done(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


def command(*args):
    out, err, threshold = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO(), gc.get_threshold()
    with (
        mock.patch.object(sys, "argv", ["probe", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    gc.set_threshold(*threshold)
    return Done(ended.value.code, out.buffer.getvalue().decode(errors="surrogateescape"), err.getvalue())


def program(*args, through=PROBE, **options):
    return subprocess.run([*through, *map(str, args)], capture_output=True, text=True, **options)


def torchrun(*args):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    line = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", *map(str, args)]
    return subprocess.run(line, capture_output=True, text=True)


def on_a_terminal(*args):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm-256color", "PATH": os.environ["PATH"]}
    with subprocess.Popen([*PROBE, *map(str, args)], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:  # its end is an error
            while piece := terminal.read(4096):
                shown += piece
    return shown.decode()
