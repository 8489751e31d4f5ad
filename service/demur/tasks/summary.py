"""A task's part of a bundle's description."""

from dataclasses import dataclass

LABELS_SHOWN = 12

Table = list[tuple[str, ...]]
"""The first row holds the headings."""


@dataclass(frozen=True)
class Summary:
    """What a bundle of one task holds and promises, beyond what all bundles do."""

    outputs_title: str
    """What the task calls its labels."""
    output_shape: list[int]
    settings: list[tuple[str, str]]
    """Each has a title and a text."""
    promises: list[str]
    caption: str
    """Says which images the figures are from."""
    figures: Table
