"""Read the values of options. Each function raises ArgumentTypeError, for argparse to show."""

from argparse import ArgumentTypeError
from fractions import Fraction


def size(text: str) -> tuple[int, int]:
    """Return the height and the width in `224` or `480x640`."""
    height, _, width = text.lower().partition("x")
    width = width or height
    if not (height.isdecimal() and width.isdecimal()):
        raise ArgumentTypeError(f"{text!r} is not a size such as 224 or 480x640")
    return int(height), int(width)


def number(text: str) -> float:
    """Return the value of `0.5` or `1/255`."""
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError) as error:
        raise ArgumentTypeError(f"{text!r} is not a number such as 0.5 or 1/255") from error


def numbers(text: str) -> list[float]:
    """Return the numbers between the commas."""
    return [number(part) for part in text.split(",") if part]


def rate(text: str) -> float:
    """Return the share in `0.01` or `1%`."""
    if text.endswith("%"):
        return number(text.removesuffix("%")) / 100
    return number(text)


def class_rate(text: str) -> tuple[str, float]:
    """Return the class and the rate in `crack=5%`."""
    name, separator, share = text.rpartition("=")
    if not separator:
        raise ArgumentTypeError(f"{text!r} is not a class and a rate, such as crack=0.05")
    return name, rate(share)
