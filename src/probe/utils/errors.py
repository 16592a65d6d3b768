"""Errors whose message is meant for the user as it stands."""


class ProbeError(Exception):
    """probe could not do what was asked. The message names the cause and the fix."""


class OptionError(ProbeError, ValueError, TypeError):
    """An argument or a configuration file is wrong, by name, type or value."""


class DamagedFileError(ProbeError):
    """A file of a run can't be read."""
