"""Argument parsing in which a repeated option is joined or refused, but never dropped."""

from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from typing import Any


class Parser(ArgumentParser):
    """Its options may be given once, unless their action says how they are joined."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.given: set[Action] = set()
        self.register("action", None, _Once)
        self.register("action", "store", _Once)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        self.given.clear()
        return super().parse_known_args(None if args is None else list(args), namespace)


class _Once(Action):
    def __call__(self, parser: Any, options: Namespace, value: Any, name: Any = None) -> None:
        _refuse_repeat(self, parser)
        setattr(options, self.dest, value)


class Switch(BooleanOptionalAction):
    """A pair of options, --x and --no-x."""

    def __call__(self, parser: Any, options: Namespace, value: Any, name: Any = None) -> None:
        _refuse_repeat(self, parser)
        super().__call__(parser, options, value, name)


class ClassRates(Action):
    """Collects pairs of a class and its rate."""

    def __call__(self, parser: Any, options: Namespace, value: Any, name: Any = None) -> None:
        rates = getattr(options, self.dest) or {}
        label, rate = value
        if label in rates:
            raise ArgumentError(self, f"given more than once for {label!r}: keep one rate")
        setattr(options, self.dest, rates | {label: rate})


def _refuse_repeat(action: Action, parser: Parser) -> None:
    if action in parser.given:
        remedy = "list all the values after one" if action.nargs == "+" else "keep one"
        raise ArgumentError(action, f"given more than once: {remedy}")
    parser.given.add(action)
