"""The command line's grammar."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from pathlib import Path

from demur import __version__
from demur.cli import commands
from demur.cli.repeats import ClassRates, Parser, Switch
from demur.cli.serving import add_serving_options

_DATA_FORMS = "class folders, a flat folder, a .csv, an .npz or an IDX images file"
_UNSEEN = "images that the network never saw"


def parser() -> ArgumentParser:
    root = Parser(
        prog="demur", description="Classify an image, and say when not to trust the answer."
    )
    root.add_argument("--version", action="version", version=f"demur {__version__}")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[..., object], summary: str) -> ArgumentParser:
        subparser = subparsers.add_parser(command.__name__, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    add_serving_options(add(commands.serve, "serve a bundle, or a folder of bundles, over HTTP"))
    _export(add(commands.export, "make a bundle from a trained network and its images"))
    _calibrate(add(commands.calibrate, "set new thresholds, or recalibrate on production images"))
    _update(add(commands.update, "fold more training images into the covariance; not retraining"))
    _evaluate(add(commands.evaluate, "measure a bundle on familiar and foreign images"))
    _predict(add(commands.predict, "classify image files"))
    _inspect(add(commands.inspect, "say what a bundle holds and promises"))
    return root


def _export(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "model",
        metavar="MODEL",
        help="an .onnx or .pt2 file, module:callable, timm:NAME, torchvision:NAME or hf:NAME",
    )
    _data(command, "images to fit on, usually the training set")
    add("--out", required=True, metavar="BUNDLE", help="the folder to write")
    held_out = command.add_mutually_exclusive_group().add_argument
    held_out("--calibration", action="append", metavar="DATA", help=f"{_UNSEEN}; may repeat")
    held_out("--unseen", action="store_true", help="the network saw none of --data, so split it")
    add("--task", choices=["classification", "regression"], help="default: classification")
    _columns(command)
    add("--new-head", action="store_true", help="fit a new last layer to the classes of --data")
    add(
        "--weights",
        metavar="FILE",
        help="your own weights for the network: safetensors, a state dict or a checkpoint",
    )
    add("--labels", metavar="FILE", help="class names, one a line, in the order of the outputs")
    add(
        "--covariance",
        choices=["blocks", "kronecker", "full"],
        help="default: blocks, or kronecker for a large last layer",
    )
    add("--layers", type=int, metavar="Q", help="how many last layers are uncertain (default: 1)")
    add("--expect-accuracy", type=_rate, metavar="R", help="stop if fewer unseen images are right")
    add(
        "--precision", choices=["float32", "int8"], help="int8 is faster on CPUs (default: float32)"
    )
    add("--max-accuracy-loss", type=_rate, metavar="R", help="that int8 may cost (default: 2%%)")
    _device(command)
    _targets(command)
    add = command.add_argument_group("MC dropout and ADF").add_argument
    add("--adf", action="store_true", help="also offer method=adf and method=dropout")
    add("--dropout", action="store_true", help="offer method=dropout alone")
    add("--dropout-rate", type=_rate, metavar="R", help="default: fitted to unseen images")
    add("--dropout-layers", type=int, metavar="N", help="default: the last quarter, and at least 2")
    add = command.add_argument_group("preprocessing, as in training").add_argument
    add("--size", type=_size, metavar="N|HxW", help="needed if the network does not state it")
    add("--fit", choices=["stretch", "crop", "pad"], help="default: stretch")
    add("--resize", type=int, metavar="N", help="with --fit crop: the shorter side before cropping")
    add(
        "--interpolation",
        choices=["nearest", "bilinear", "bicubic", "lanczos"],
        help="default: bilinear",
    )
    add("--colour", "--color", choices=["grey", "rgb", "bgr"], help="default: grey or rgb")
    add("--scale", type=_number, help="multiplies the 0-255 pixel values (default: 1/255)")
    add("--mean", type=_numbers, nargs="+", help="subtracted after scaling")
    add("--std", type=_numbers, nargs="+", help="divides after that")
    add(
        "--background",
        type=int,
        metavar="0-255",
        help="the grey behind transparency and padding (default: 255)",
    )
    add(
        "--reduced-decoding",
        action=Switch,
        help="decode large JPEGs at a smaller size, which is faster (default: for classifiers)",
    )


def _calibrate(command: ArgumentParser, data: str = _UNSEEN) -> None:
    add = command.add_argument
    add("bundle", metavar="BUNDLE")
    _data(command, data)
    add("--out", required=True, metavar="BUNDLE", help="the folder to write; it may be BUNDLE")
    _columns(command)
    _device(command)
    _targets(command)


def _update(command: ArgumentParser) -> None:
    _calibrate(command, data="more of the network's training images")
    command.add_argument(
        "--calibration", action="append", metavar="DATA", help=f"{_UNSEEN}; may repeat"
    )


def _evaluate(command: ArgumentParser) -> None:
    add = command.add_argument
    add("bundle", metavar="BUNDLE")
    _data(command, "familiar images")
    add("--foreign", action="append", metavar="DATA", help="images of other things; may repeat")
    add("--against", metavar="OLD", help="also exit with status 3 if BUNDLE is worse than OLD")
    add("--out", metavar="REPORT", help="write an HTML report to this file")
    add("--json", action="store_true", dest="as_json", help="print the figures as JSON")
    _columns(command)
    _device(command)


def _data(command: ArgumentParser, purpose: str) -> None:
    add = command.add_argument
    add("--data", required=True, action="append", help=f"{purpose}: {_DATA_FORMS}; may repeat")
    add(
        "--exclude",
        action="append",
        metavar="GLOB",
        help="leave out the files or folders that match, such as '*_mask.png'; may repeat",
    )
    add(
        "--group-by",
        metavar="REGEX",
        help=r"take each image's group from its path, such as '(part\d+)_'",
    )


def _columns(command: ArgumentParser) -> None:
    command.add_argument(
        "--target",
        action="append",
        metavar="COLUMN",
        help="for regression: a table's column for each output, in order; may repeat",
    )


def _device(command: ArgumentParser) -> None:
    command.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)"
    )


def _targets(command: ArgumentParser) -> None:
    add = partial(
        command.add_argument_group("stated rates (0.01 is one in a hundred)").add_argument,
        type=_rate,
    )
    add(
        "--false-alarm-rate",
        metavar="R",
        help="of familiar images called unfamiliar (default: 1%%)",
    )
    add("--max-error", metavar="R", help="of accepted answers that are wrong")
    add(
        "--max-miss",
        type=_class_rate,
        action=ClassRates,
        metavar="CLASS=R",
        help="of one class's images that are accepted as another; may repeat",
    )
    add("--max-flagged", metavar="R", help="of images that are flagged")
    add(
        "--coverage",
        metavar="C",
        help="of regression intervals that hold the truth (default: 90%%)",
    )
    add("--gamma", metavar="G", help="a fixed confidence threshold instead (default: 0.9)")


def _predict(command: ArgumentParser) -> None:
    add = command.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    where = command.add_mutually_exclusive_group().add_argument
    where("--bundle", help="default: the built-in digits")
    where("--url", help="a running service, such as http://127.0.0.1:8000")
    form = partial(
        command.add_mutually_exclusive_group().add_argument,
        action="store_const",
        dest="form",
        default="table",
    )
    form("--json", const="json", help="print one prediction a line")
    form("--csv", const="csv", help="print a table for a spreadsheet")
    add(
        "--copy-outliers", type=Path, metavar="DIR", help="copy each flagged image into this folder"
    )
    add("--logits", action="store_const", const=True, help="with --json: add the logits' Gaussian")
    add("--method", choices=["calibrated", "votes", "dropout", "adf"], help="default: calibrated")
    add("--gamma", type=float, help="override the confidence threshold")
    add("--samples", type=int, help="override the number of samples")
    add("--noise-std", type=_number, metavar="S", help="the noise for ADF; black to white is 1")
    add(
        "--uncorrected",
        action="store_const",
        const=False,
        dest="corrected",
        help="ADF as it was published",
    )
    add("--passes", type=int, metavar="T", help="override the number of dropout passes")
    add("--coverage", type=_rate, metavar="C", help="of a prediction set, or of an interval")
    _device(command)


def _inspect(command: ArgumentParser) -> None:
    command.add_argument("bundle", nargs="?", metavar="BUNDLE", help="default: the built-in digits")
    command.add_argument("--json", action="store_true", dest="as_json", help="print the manifest")


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdecimal() and (width or height).isdecimal()):
        raise ArgumentTypeError(f"{text!r} is not a size such as 224 or 480x640")
    return int(height), int(width or height)


def _number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError):
        raise ArgumentTypeError(f"{text!r} is not a number such as 0.5 or 1/255") from None


def _rate(text: str) -> float:
    return _number(text[:-1]) / 100 if text.endswith("%") else _number(text)


def _class_rate(text: str) -> tuple[str, float]:
    name, separator, rate = text.rpartition("=")
    if not separator:
        raise ArgumentTypeError(f"{text!r} is not a class and a rate, such as crack=0.05")
    return name, _rate(rate)


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in text.split(",") if part]
