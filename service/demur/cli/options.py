"""The groups of options that commands are made of."""

from argparse import ArgumentParser
from typing import get_args

from demur.cli import values
from demur.cli.repeats import ClassRates, Switch
from demur.schema import MethodName, RuntimeName

_DATA_FORMS = "class folders, a flat folder, a .csv, an .npz or an IDX images file"


def add_data(command: ArgumentParser, purpose: str) -> None:
    """Add `--data`, whose help begins with `purpose`, and the options that select from it."""
    command.add_argument(
        "--data", required=True, action="append", help=f"{purpose}: {_DATA_FORMS}; may repeat"
    )
    command.add_argument(
        "--exclude",
        action="append",
        metavar="GLOB",
        help="leave out the files or folders that match, such as '*_mask.png'; may repeat",
    )
    command.add_argument(
        "--group-by",
        metavar="REGEX",
        help=r"take each image's group from its path, such as '(part\d+)_'",
    )


def add_foreign(command: ArgumentParser) -> None:
    """Add the option that gives the flag examples to learn from."""
    command.add_argument(
        "--foreign",
        action="append",
        metavar="DATA",
        help="images that must be flagged, for the flag to learn from; may repeat",
    )


def add_target(command: ArgumentParser) -> None:
    """Add `--target`."""
    command.add_argument(
        "--target",
        action="append",
        metavar="COLUMN",
        help="for regression: a table's column for each output, in order; may repeat",
    )


def add_device(command: ArgumentParser) -> None:
    """Add `--device`."""
    command.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)"
    )


def add_runtime(command: ArgumentParser) -> None:
    """Add `--runtime`."""
    command.add_argument(
        "--runtime",
        choices=get_args(RuntimeName),
        default="onnxruntime",
        help="openvino is faster on CPUs with bfloat16 (default: onnxruntime)",
    )


def add_rates(command: ArgumentParser, with_coverage: bool = True) -> None:
    """Add the rates that a bundle can promise."""
    group = command.add_argument_group("stated rates (0.01 is one in a hundred)")
    group.add_argument(
        "--false-alarm-rate",
        type=values.rate,
        metavar="R",
        help="of familiar images called unfamiliar (default: 1%%)",
    )
    group.add_argument(
        "--max-error", type=values.rate, metavar="R", help="of accepted answers that are wrong"
    )
    group.add_argument(
        "--max-miss",
        type=values.class_rate,
        action=ClassRates,
        metavar="CLASS=R",
        help="of one class's images that are accepted as another; may repeat",
    )
    group.add_argument(
        "--max-flagged", type=values.rate, metavar="R", help="of images that are flagged"
    )
    if with_coverage:
        group.add_argument(
            "--coverage",
            type=values.rate,
            metavar="C",
            help="of regression intervals that hold the truth (default: 90%%)",
        )
    group.add_argument(
        "--gamma",
        type=values.rate,
        metavar="G",
        help="a fixed confidence threshold instead (default: 0.9)",
    )


def add_network(command: ArgumentParser) -> None:
    """Add the options that say how export takes the network apart and fits it."""
    command.add_argument(
        "--new-head", action="store_true", help="fit a new last layer to the classes of --data"
    )
    command.add_argument(
        "--weights",
        metavar="FILE",
        help="your own weights for the network: safetensors, a state dict or a checkpoint",
    )
    command.add_argument(
        "--labels", metavar="FILE", help="class names, one a line, in the order of the outputs"
    )
    command.add_argument(
        "--covariance",
        choices=["blocks", "kronecker", "full"],
        help="default: blocks, or kronecker for a large last layer",
    )
    command.add_argument(
        "--layers", type=int, metavar="Q", help="how many last layers are uncertain (default: 1)"
    )
    command.add_argument(
        "--expect-accuracy",
        type=values.rate,
        metavar="R",
        help="stop if fewer unseen images are right",
    )
    command.add_argument(
        "--precision", choices=["float32", "int8"], help="int8 is faster on CPUs (default: float32)"
    )
    command.add_argument(
        "--max-accuracy-loss",
        type=values.rate,
        metavar="R",
        help="that int8 may cost (default: 2%%)",
    )


def add_dropout(command: ArgumentParser) -> None:
    """Add the options that give a bundle MC dropout and ADF."""
    group = command.add_argument_group("MC dropout and ADF")
    group.add_argument(
        "--adf", action="store_true", help="also offer method=adf and method=dropout"
    )
    group.add_argument("--dropout", action="store_true", help="offer method=dropout alone")
    group.add_argument(
        "--dropout-rate", type=values.rate, metavar="R", help="default: fitted to unseen images"
    )
    group.add_argument(
        "--dropout-layers", type=int, metavar="N", help="default: the last quarter, and at least 2"
    )


def add_preprocessing(command: ArgumentParser) -> None:
    """Add the options that say how a picture becomes the network's input."""
    group = command.add_argument_group("preprocessing, as in training")
    group.add_argument(
        "--size", type=values.size, metavar="N|HxW", help="needed if the network does not state it"
    )
    group.add_argument("--fit", choices=["stretch", "crop", "pad"], help="default: stretch")
    group.add_argument(
        "--resize", type=int, metavar="N", help="with --fit crop: the shorter side before cropping"
    )
    group.add_argument(
        "--interpolation",
        choices=["nearest", "bilinear", "bicubic", "lanczos"],
        help="default: bilinear",
    )
    group.add_argument(
        "--colour", "--color", choices=["grey", "rgb", "bgr"], help="default: grey or rgb"
    )
    group.add_argument(
        "--scale", type=values.number, help="multiplies the 0-255 pixel values (default: 1/255)"
    )
    group.add_argument("--mean", type=values.numbers, nargs="+", help="subtracted after scaling")
    group.add_argument("--std", type=values.numbers, nargs="+", help="divides after that")
    group.add_argument(
        "--background",
        type=int,
        metavar="0-255",
        help="the grey behind transparency and padding (default: 255)",
    )
    group.add_argument(
        "--reduced-decoding",
        action=Switch,
        help="decode large JPEGs at a smaller size, which is faster (default: for classifiers)",
    )


def add_overrides(command: ArgumentParser) -> None:
    """Add the options of one prediction. Each is None unless it is given."""
    command.add_argument(
        "--logits", action="store_true", default=None, help="with --json: add the logits' Gaussian"
    )
    command.add_argument("--method", choices=get_args(MethodName), help="default: calibrated")
    command.add_argument("--gamma", type=float, help="override the confidence threshold")
    command.add_argument("--samples", type=int, help="override the number of samples")
    command.add_argument(
        "--noise-std",
        type=values.number,
        metavar="S",
        help="the noise for ADF; black to white is 1",
    )
    command.add_argument(
        "--uncorrected",
        action="store_false",
        default=None,
        dest="corrected",
        help="ADF as it was published",
    )
    command.add_argument(
        "--passes", type=int, metavar="T", help="override the number of dropout passes"
    )
    command.add_argument(
        "--coverage", type=values.rate, metavar="C", help="of a prediction set, or of an interval"
    )
