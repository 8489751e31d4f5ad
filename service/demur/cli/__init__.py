"""The `demur` command: a thin layer over the package's public functions."""

import io
import logging
import os
import sys
from collections.abc import Sequence

from demur.cli.arguments import parser
from demur.errors import DemurError
from demur.system.logs import log_to_stderr
from demur.system.spelling import command_line_spelling
from demur.system.text import printable

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(parser().parse_args(argv))
    command = options.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    log_to_stderr(options.get("log_format", "text"))
    try:
        with command_line_spelling():
            return int(command(**{k: v for k, v in options.items() if v is not None}) or 0)
    except DemurError as error:
        if options.get("log_format") == "json":
            logging.getLogger("demur").error("%s", error)
            return 1
        print("\n".join(map(printable, f"demur: {error}".split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
