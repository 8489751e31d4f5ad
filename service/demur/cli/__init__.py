"""The `demur` command: a thin layer over the package's public functions."""

import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from demur.cli.arguments import parser
from demur.errors import DemurError
from demur.system.logs import log_to_stderr
from demur.system.spelling import command_line_spelling
from demur.system.text import printable

_FAILED = 1
_INTERRUPTED = 130

log = logging.getLogger("demur")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status.

    Args:
        argv: The arguments after `demur`. The default is those of this process.
    """
    arguments = vars(parser().parse_args(argv))
    command = arguments.pop("command")
    debug = arguments.pop("debug")
    options = {name: value for name, value in arguments.items() if value is not None}
    log_format = options.get("log_format", "text")

    # By default torch's idle threads spin, and two commands at once all but stop each other.
    # This is read when torch is loaded.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    log_to_stderr(log_format)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")

    try:
        with command_line_spelling():
            status: int = command(**options)
    except DemurError as error:
        _show_error(error, log_format, debug)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes on exit, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    return status


def _show_error(error: DemurError, log_format: str, debug: bool) -> None:
    if log_format == "json":
        log.error("%s", error, exc_info=error if debug else None)
        return
    text = f"demur: {error}"
    if debug:
        text = "".join(traceback.format_exception(error)) + text
    for line in text.split("\n"):
        print(printable(line), file=sys.stderr)
