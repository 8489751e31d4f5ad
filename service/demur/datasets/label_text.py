"""Normalise the text of labels, so that `Cat` and `cat`, or `0` and `0.0`, can be matched."""

import re
import unicodedata
from decimal import Decimal

# A terminal's colour codes, the padding of fixed-width exports, and marks of no width.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# pandas writes 1 as 1.0, and NumPy as 1.0e+00. Without a sign, 4e00 is more likely a code.
_FLOAT = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE][-+]\d\d?)")
_FULL_STOP = re.compile(r"(?<=\w)\.$")
# A hyphen at either end separates nothing. It is a sign, as in -1 or A-.
_WORD_SEPARATOR = re.compile(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])")


def composed(label: str) -> str:
    """Return the label with each accented letter as one character."""
    return unicodedata.normalize("NFC", label)


def cleaned(label: str) -> str:
    """Return the label without invisible characters, and with a whole number written as one."""
    visible = _INVISIBLE.sub("", composed(label)).strip()
    if _FLOAT.fullmatch(visible) and float(visible).is_integer():
        return str(int(Decimal(visible)))
    return visible or label


def normalised(label: str) -> str:
    """Return the cleaned label in lower case, with single spaces between its words."""
    text = _FULL_STOP.sub("", cleaned(label))
    if text.isdecimal():
        return str(int(text))
    text = unicodedata.normalize("NFKC", text)
    text = _WORD_SEPARATOR.sub(" ", text)
    return text.strip("_").casefold()


def comparison_key(label: str) -> str:
    """Return a text that all the spellings of one label share."""
    text = cleaned(label).removesuffix(".")
    # The letters `a` and `A` may be two classes.
    if len(text) == 1 and text.isalpha():
        return text
    return normalised(label)


def same_label(first: str, second: str) -> bool:
    """Return whether two texts are spellings of one label."""
    return comparison_key(first) == comparison_key(second)
