"""Helpers for the tests of `probe.compare`."""

import pyarrow.compute as pc

import probe


def open_without_hook_failures(folder):
    """A hook that has failed while recording is a failed test."""
    run = probe.open(folder)
    failures = run.sql("SELECT data->>'traceback' AS t FROM events WHERE (data->>'traceback') IS NOT NULL")
    assert not failures.num_rows, failures["t"][0].as_py()
    return run


def only_error(comparison):
    errors = [finding for finding in comparison.findings if finding.severity == "error"]
    assert len(errors) == 1, str(comparison)
    return errors[0]


def cause(comparison):
    """The cause, step and place of the only error."""
    error = only_error(comparison)
    return error.evidence["cause"], error.step, error.where.removeprefix("LlamaForCausalLM.")


def problems(comparison):
    """The messages of the errors and the warnings."""
    return [finding.message for finding in comparison.findings if finding.severity != "info"]


def rows(comparison, **wanted):
    """The rows of the table that have these values."""
    table = comparison.table
    for column, value in wanted.items():
        table = table.filter(pc.field(column) == value)
    return table.to_pylist()
