"""What a launch writes to the terminal, without Ray's processes."""

import os
import sys

from probe.analysis.finding import Finding
from probe.live.notifier import Notifier
from probe.orchestrator import ray_output
from probe.orchestrator.console import Console
from probe.storage.layout import DEFAULT_WORLD, RankFiles


def test_a_ranks_output_is_relayed_by_whole_lines(tmp_path, capsys):
    log = RankFiles(tmp_path, 0, DEFAULT_WORLD, 1).log("stdout")
    log.parent.mkdir(parents=True)
    log.write_text("10%\r100%\n\x1b[A\nunfinished")
    console = Console(tmp_path, 2)
    console.show_output()
    assert capsys.readouterr().out == "[rank 1] 100%\n"
    console.show_output(to_the_end=True)
    assert capsys.readouterr().out == "[rank 1] unfinished\n"


def test_a_finding_is_logged_once_and_erases_the_progress_line_first(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    finding = Finding.create("mine", "warning", "100% of \x1b[2J", details=["more"], advice="less")
    console = Console(tmp_path, 1)
    notifier = Notifier(None)
    with console.clearing_for_logs():
        console.progress("step 3")
        notifier.notify([finding])
        notifier.notify([finding])
    progress, logged = capsys.readouterr().err.split("\r\x1b[K")
    assert progress.startswith("probe: step 3, ")
    assert logged == "probe: 100% of \\x1b[2J\n"


def test_only_rays_native_lines_are_hidden(capfd):
    prefix = b"[2025-01-31 12:00:00,000 %s 12 12] authentication_token_loader.cc:4: "
    with ray_output.hide_native_output():
        os.write(2, prefix % b"I" + b"made a token\n")
        os.write(2, b"from another thread\n")
        os.write(2, prefix % b"W" + b"others could read it\n")
    os.write(2, b"later\n")
    assert capfd.readouterr().err == "from another thread\nprobe: Ray: others could read it\nlater\n"
