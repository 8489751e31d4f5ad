"""Name an option as its caller spelt it: `--max-error` in a shell, and `max_error` in Python."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction

_on_command_line = ContextVar("on_command_line", default=False)


@contextmanager
def command_line_spelling() -> Iterator[None]:
    """Spell options as flags inside this block."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def on_command_line() -> bool:
    """Return whether options are being spelt as flags."""
    return _on_command_line.get()


def option(keyword: str, value: object = None) -> str:
    """Spell an option for a message.

    Args:
        keyword: The option's name in Python, such as "max_error".
        value: A value to show with it, if any. True stands for a switch.
    """
    if on_command_line():
        return _as_flag(keyword, value)
    if value is None:
        return f"`{keyword}`"
    if isinstance(value, Fraction):  # As one would type it: 1/255.
        return f"{keyword}={value}"
    return f"{keyword}={value!r}"


def options(**values: object) -> str:
    """Spell several options with their values, ready to be pasted into a command or a call."""
    separator = " " if on_command_line() else ", "
    return separator.join(option(keyword, value) for keyword, value in values.items())


def repeated_option(keyword: str, *values: object) -> str:
    """Spell an option that is given once for each path or glob, ready to be pasted."""
    texts = [str(value) for value in values]
    if on_command_line():
        return " ".join(option(keyword, shlex.quote(text)) for text in texts)
    return option(keyword, texts)


def _as_flag(keyword: str, value: object) -> str:
    flag = "--" + keyword.replace("_", "-")
    if value is None or value is True:
        return flag
    if isinstance(value, dict):
        return " ".join(f"{flag} {name}={item}" for name, item in value.items())
    if isinstance(value, tuple | list):
        return " ".join([flag, *map(str, value)])
    return f"{flag} {value}"
