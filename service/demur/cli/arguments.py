"""The command line's grammar: the commands, and which options each takes."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

from demur import __version__
from demur.cli import commands, options
from demur.cli.repeats import Parser
from demur.cli.serving import add_serving_options
from demur.tasks.presentation import PRESENTERS

_UNSEEN = "images that the network never saw"
_BUILT_IN = "default: the built-in digits"
_REWRITTEN = "the folder to write; it may be BUNDLE"


def parser() -> ArgumentParser:
    """Return the parser of `demur`. The `command` of its result is the function to call."""
    root = Parser(
        prog="demur", description="Classify an image, and say when not to trust the answer."
    )
    root.add_argument("--version", action="version", version=f"demur {__version__}")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add(
        command: Callable[..., int], add_arguments: Callable[[ArgumentParser], None], summary: str
    ) -> None:
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        add_arguments(subparser)
        subparser.add_argument(
            "--debug", action="store_true", help="show an error's traceback, with its causes"
        )

    add(commands.serve, add_serving_options, "serve a bundle, or a folder of bundles, over HTTP")
    add(commands.export, _export, "make a bundle from a trained network and its images")
    add(commands.calibrate, _calibrate, "set new thresholds, or recalibrate on production images")
    add(commands.update, _update, "fold more training images into the covariance; not retraining")
    add(commands.evaluate, _evaluate, "measure a bundle on familiar and foreign images")
    add(commands.predict, _predict, "classify image files")
    add(commands.inspect, _inspect, "say what a bundle holds and promises")
    return root


def _export(command: ArgumentParser) -> None:
    command.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="an .onnx or .pt2 file, module:callable, timm:NAME, torchvision:NAME or hf:NAME; "
        "without one, demur chooses a backbone and fits a new head",
    )
    command.add_argument(
        "--then", metavar="MODEL", help="a larger network, which answers where the first is unsure"
    )
    options.add_data(command, "images to fit on, usually the training set")
    command.add_argument("--out", required=True, metavar="BUNDLE", help="the folder to write")

    held_out = command.add_mutually_exclusive_group()
    held_out.add_argument(
        "--calibration", action="append", metavar="DATA", help=f"{_UNSEEN}; may repeat"
    )
    held_out.add_argument(
        "--unseen", action="store_true", help="the network saw none of --data, so split it"
    )

    # Every task has a presenter, and unlike the tasks themselves those load no torch.
    command.add_argument("--task", choices=list(PRESENTERS), help="default: classification")
    options.add_target(command)
    options.add_network(command)
    options.add_device(command)
    options.add_foreign(command)
    options.add_rates(command)
    options.add_dropout(command)
    options.add_preprocessing(command)


def _calibrate(command: ArgumentParser) -> None:
    command.add_argument("bundle", metavar="BUNDLE")
    options.add_data(command, _UNSEEN)
    command.add_argument("--out", required=True, metavar="BUNDLE", help=_REWRITTEN)
    options.add_target(command)
    options.add_device(command)
    options.add_foreign(command)
    options.add_rates(command)


def _update(command: ArgumentParser) -> None:
    command.add_argument("bundle", metavar="BUNDLE")
    options.add_data(command, "more of the network's training images")
    command.add_argument("--out", required=True, metavar="BUNDLE", help=_REWRITTEN)
    command.add_argument(
        "--calibration", action="append", metavar="DATA", help=f"{_UNSEEN}; may repeat"
    )
    options.add_device(command)
    # No bundle that can be updated has targets or intervals.
    options.add_rates(command, with_coverage=False)


def _evaluate(command: ArgumentParser) -> None:
    command.add_argument("bundle", metavar="BUNDLE")
    options.add_data(command, "familiar images")
    command.add_argument(
        "--foreign", action="append", metavar="DATA", help="images of other things; may repeat"
    )
    command.add_argument(
        "--against", metavar="OLD", help="also exit with status 3 if BUNDLE is worse than OLD"
    )
    command.add_argument("--out", metavar="REPORT", help="write an HTML report to this file")
    command.add_argument(
        "--json", action="store_true", dest="as_json", help="print the figures as JSON"
    )
    options.add_target(command)
    options.add_device(command)
    options.add_runtime(command)


def _predict(command: ArgumentParser) -> None:
    command.add_argument("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")

    source = command.add_mutually_exclusive_group()
    source.add_argument("--bundle", help=_BUILT_IN)
    source.add_argument("--url", help="a running service, such as http://127.0.0.1:8000")

    formats = command.add_mutually_exclusive_group()
    summaries = {"json": "print one prediction a line", "csv": "print a table for a spreadsheet"}
    for name, summary in summaries.items():
        formats.add_argument(
            f"--{name}", action="store_const", const=name, dest="output_format", help=summary
        )
    command.set_defaults(output_format="table")

    command.add_argument(
        "--copy-outliers", type=Path, metavar="DIR", help="copy each flagged image into this folder"
    )
    options.add_overrides(command)
    options.add_device(command)
    options.add_runtime(command)


def _inspect(command: ArgumentParser) -> None:
    command.add_argument("bundle", nargs="?", metavar="BUNDLE", help=_BUILT_IN)
    command.add_argument("--json", action="store_true", dest="as_json", help="print the manifest")
