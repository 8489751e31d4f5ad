"""The options of `demur serve`."""

import os
from argparse import ArgumentParser
from pathlib import Path

from demur.server.settings import OPTIONS, Settings


def add_serving_options(command: ArgumentParser) -> None:
    command.add_argument(
        "path",
        nargs="?",
        default=os.environ.get("DEMUR_PATH") or None,
        metavar="PATH",
        help="a bundle or a folder of bundles (DEMUR_PATH; default: the built-in digits)",
    )
    for name, summary in OPTIONS.items():
        variable, default = f"DEMUR_{name.upper()}", getattr(Settings, name)
        command.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=os.environ.get(variable) or default,
            help=f"{summary} ({variable}; default: {default if default != '' else 'none'})",
        )
    command.add_argument(
        "--api-keys-file",
        type=Path,
        default=os.environ.get("DEMUR_API_KEYS_FILE") or None,
        metavar="FILE",
        help="require one of the keys in this file, one a line (DEMUR_API_KEYS_FILE; or list "
        "them, with commas, in DEMUR_API_KEYS)",
    )
