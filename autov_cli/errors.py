"""Errors that users see. Each message is one sentence with the cause and the fix."""


class AutoVError(Exception):
    """A failure. Raised while working on a row, it fails that row alone."""

    exit_code = 1


class InputError(AutoVError):
    """A wrong call or unusable input."""

    exit_code = 2


class FatalError(AutoVError):
    """A failure that every later row would meet too, so it stops a job."""
