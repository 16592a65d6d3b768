"""Judging a job while it runs, and telling people."""
