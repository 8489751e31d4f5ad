"""Argument parsing in which a repeated option is joined or refused, but never dropped."""

from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from typing import Any


class Parser(ArgumentParser):
    """A parser whose options may be given once, unless their action says how they are joined."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._given: set[Action] = set()
        self.register("action", None, _StoreOnce)
        self.register("action", "store", _StoreOnce)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        self._given.clear()
        return super().parse_known_args(None if args is None else list(args), namespace)

    def refuse_repeat(self, action: Action) -> None:
        """Note that an option was given.

        Raises:
            ArgumentError: It has been given before.
        """
        if action in self._given:
            remedy = "list all the values after one" if action.nargs == "+" else "keep one"
            raise ArgumentError(action, f"given more than once: {remedy}")
        self._given.add(action)


class _StoreOnce(Action):
    """The default action: keep an option's value."""

    def __call__(self, parser: Any, options: Namespace, value: Any, flag: Any = None) -> None:
        parser.refuse_repeat(self)
        setattr(options, self.dest, value)


class Switch(BooleanOptionalAction):
    """A pair of options, --x and --no-x, of which one may be given."""

    def __call__(self, parser: Any, options: Namespace, value: Any, flag: Any = None) -> None:
        parser.refuse_repeat(self)
        super().__call__(parser, options, value, flag)


class ClassRates(Action):
    """An option that may be given once for each class, and collects the rates in a dict."""

    def __call__(self, parser: Any, options: Namespace, value: Any, flag: Any = None) -> None:
        rates = getattr(options, self.dest) or {}
        label, rate = value
        if label in rates:
            raise ArgumentError(self, f"given more than once for {label!r}: keep one rate")
        setattr(options, self.dest, rates | {label: rate})
