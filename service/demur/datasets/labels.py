"""The labels of a set: those that are no class, their usual spellings, and their counts."""

from collections import Counter
from collections.abc import Iterable, Sequence

from demur.datasets.example import Example
from demur.datasets.label_text import cleaned, comparison_key, normalised
from demur.datasets.splits import count_groups
from demur.system.text import printable

UNLABELLED = -1
"""The class index of an image that has no class."""
FOREIGN = "(foreign)"
"""The label of an image that must be flagged. It is never a class."""

_MOST_CLASSES_COUNTED = 20
_MOST_NAMES_QUOTED = 6


def as_label(text: str) -> str:
    """Return FOREIGN for any spelling of it, and other text as it is."""
    return FOREIGN if normalised(text) == FOREIGN else text


def doubt_about_foreign(label: str, image: str) -> str | None:
    """Return a doubt if an image's label is FOREIGN without its brackets."""
    if f"({normalised(label)})" != FOREIGN:
        return None
    return (
        f"The label {label!r} of {image} may be a class, or may mark images of no class. If it "
        f"marks those, write it with brackets: {FOREIGN}."
    )


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Return the commonest spelling of each label, such as `cat` for `Cat`."""
    counts = Counter(labels)
    commonest_first = sorted(counts, key=lambda label: (-counts[label], label))
    usual: dict[str, str] = {}
    for label in commonest_first:
        usual.setdefault(comparison_key(label), cleaned(label))
    return {label: usual[comparison_key(label)] for label in counts}


def class_counts(examples: Sequence[Example]) -> str:
    """Return a line that counts the images of each class, or of the largest and smallest ones."""
    counts = Counter(example.label for example in examples)
    unlabelled = counts.pop(None, 0)
    foreign = counts.pop(FOREIGN, 0)

    entries = [f"{label} {count:,}" for label, count in counts.most_common()]
    omitted = len(entries) - _MOST_CLASSES_COUNTED
    if omitted > 0:
        half = _MOST_CLASSES_COUNTED // 2
        entries = [*entries[:half], f"… {omitted:,} more classes …", *entries[-half:]]
    if unlabelled:
        entries.append(f"unlabelled {unlabelled:,}")
    if foreign:
        entries.append(f"{FOREIGN} {foreign:,}")

    total = f"{len(examples):,} images"
    if any(example.group for example in examples):
        total += f" in {count_groups(examples):,} groups"
    return printable(f"{total}: {', '.join(entries)}")


def quote_some(names: Iterable[str]) -> str:
    """Return the first few names in sorted order, quoted for a message."""
    ordered = sorted(names)
    quoted = [repr(name) for name in ordered[:_MOST_NAMES_QUOTED]]
    if len(ordered) > _MOST_NAMES_QUOTED:
        quoted.append("…")
    return ", ".join(quoted)
