"""The command line. Commands import what is slow inside their bodies, so `--help` is quick."""

import io
import logging
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from autov_cli.cli.app import app
from autov_cli.cli.output import say
from autov_cli.errors import AutoVError


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would use a code page for files
    logger = logging.getLogger("autov_cli")
    logger.handlers = [_Notices()]
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="autov")
    except AutoVError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_code)
    except MemoryError:
        say("Error: Out of memory; raise the job's memory limit, or use a smaller model.")
        sys.exit(1)
    except OSError as error:
        place = f" at {error.filename}" if error.filename else ""
        say(f"Error: {error.strerror or error}{place}; fix that and run the same command again.")
        sys.exit(1)
    sys.exit(0)


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    """The first signal lets the running questions finish; a second one leaves at once."""
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda again, _: os._exit(128 + again))
    sys.exit(128 + number)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
