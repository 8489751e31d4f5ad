"""Use the labels that are kept in a file among a folder's images, such as metadata.csv."""

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from demur.datasets.example import Example
from demur.datasets.joining import file_identity, join
from demur.datasets.label_text import comparison_key
from demur.datasets.labels import FOREIGN
from demur.datasets.rows import TABLE_SUFFIXES
from demur.datasets.selection import Exclusions
from demur.datasets.split_names import role_of
from demur.datasets.tables import Table
from demur.datasets.walking import entries
from demur.errors import DataError
from demur.system.spelling import repeated_option

_RECORD_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods", ".parquet")
_TEXT_SUFFIXES = (".txt", ".json", ".ndjson", ".lst", ".xml", ".yaml", ".yml")
_NOTICE = re.compile("licen[cs]e|readme|attribution|credits|sums|submission", flags=re.IGNORECASE)
_WORD_SEPARATOR = re.compile(r"""[\s/\\,;|"'<>]+""")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""What Label Studio puts before the name of a file."""
_CHARACTERS_SEARCHED = 2**20

Reader = Callable[[Path, Exclusions], list[Example]]
"""A function that lists the examples in a table or an archive."""

log = logging.getLogger("demur")


def find_label_files(folder: Path, images: Sequence[Path], exclusions: Exclusions) -> list[Path]:
    """Return the folder's tables, and its text files that name one of its images."""
    image_stems = {image.stem for image in images}
    label_files = []
    for file in entries(folder):
        suffix = file.suffix.lower()
        if suffix not in _RECORD_SUFFIXES + _TEXT_SUFFIXES or not file.is_file():
            continue
        describes_one_image = file.stem in image_stems
        if describes_one_image or _NOTICE.search(file.stem) or exclusions.leaves_out(file):
            continue
        if suffix in _RECORD_SUFFIXES or _mentions_any(file, images):
            label_files.append(file)
    # A spreadsheet that has been saved as a CSV is no rival to that.
    readable = {file.stem for file in label_files if file.suffix.lower() in TABLE_SUFFIXES}
    return [
        file
        for file in label_files
        if file.suffix.lower() in TABLE_SUFFIXES or file.stem not in readable
    ]


def label_from(
    folder: Path,
    files: Sequence[Path],
    examples: list[Example],
    read: Reader,
    exclusions: Exclusions,
) -> list[Example]:
    """Return the images of a flat folder, with what its label file, if any, says of them.

    Args:
        folder: The set.
        files: The label files in it. If it has none and is a split, one beside it is sought.
        examples: Its images.
        read: Reads a label file.
        exclusions: The files that are left out.

    Raises:
        DataError: There are several label files, or the one that there is cannot be used.
    """
    files = files or _tables_beside_split(folder, examples, exclusions)
    if not files:
        return examples
    if len(files) > 1:
        others = [file.name for file in files[1:]]
        raise DataError(
            f"Any of {', '.join(map(str, files))} could hold the folder's labels: give the right "
            "one instead of the folder, or pass over the others, as with "
            f"{repeated_option('exclude', *others)}."
        )

    file = files[0]
    try:
        rows = _rows_about(examples, file, read, exclusions)
    except DataError as error:
        raise DataError(
            f"{file} seems to hold the folder's labels, but cannot be used. {error} To use the "
            f"images without it, pass {repeated_option('exclude', file.name)}."
        ) from error
    return _with_unlisted(file, rows, examples)


def annotate_from(
    files: Sequence[Path], examples: list[Example], read: Reader, exclusions: Exclusions
) -> list[Example]:
    """Return the images of class folders, with what label files add, such as groups.

    Raises:
        DataError: A label file contradicts the class folders.
    """
    for file in files:
        try:
            rows = _rows_about(examples, file, read, exclusions)
        except DataError as error:
            log.warning("The labels are the folders' names, and %s is not used. %s", file, error)
            continue
        if _count_classes(examples) == 1 and _count_classes(rows) > 1:
            # The one folder is only where the table's images are kept.
            unlabelled = [Example(example.name, example.source) for example in examples]
            examples = _with_unlisted(file, rows, unlabelled)
            continue
        if _count_classes(rows) == len(rows) > 2 * _count_classes(examples):
            continue  # It only numbers the images, as CUB's images.txt does.
        row_of = {_identity(row): row for row in join(rows)}
        pairs = [(example, row_of.get(_identity(example))) for example in examples]
        contradiction = _first_contradiction(pairs)
        if contradiction is not None:
            raise DataError(
                f"{file} contradicts the class folders: it labels {contradiction.name} "
                f"{contradiction.label!r}. Give that file instead of the folder, or keep to the "
                f"folders with {repeated_option('exclude', file.name)}."
            )
        examples = [_annotate(example, row) for example, row in pairs]
    return examples


def _mentions_any(file: Path, images: Sequence[Path]) -> bool:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(_CHARACTERS_SEARCHED)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    # A name with spaces in it is known by its last word.
    last_words = {image.name.split()[-1] for image in images}
    words = _WORD_SEPARATOR.split(text)
    originals = [_UPLOAD_PREFIX.sub("", word) for word in words]
    if not last_words.isdisjoint(words + originals):
        return True
    # Any text may hold a word that is an image's id, but only a list begins most lines with one.
    stems = {image.stem for image in images}
    first_words = [_WORD_SEPARATOR.split(line)[0] for line in text.splitlines() if line]
    listed = stems.intersection(first_words)
    return len(listed) > max(len(first_words), len(stems)) / 2


def _tables_beside_split(
    folder: Path, examples: list[Example], exclusions: Exclusions
) -> list[Path]:
    """Return the tables beside a folder such as train/ that are about it, as train.csv is."""
    role = role_of(folder.name)
    if role is None:
        return []
    images = [example.files[0] for example in examples]
    present = {file_identity(image) for image in images}
    tables = []
    for file in find_label_files(folder.parent, images, exclusions):
        if role_of(file.stem) not in (role, None) or file.suffix.lower() not in TABLE_SUFFIXES:
            continue
        try:
            table = Table(file, exclusions)
            listed = {file_identity(table.image_in(row, table.file)) for row in table.body}
        except DataError as error:
            log.warning("%s is not used. %s", file, error)
            continue
        if not present.isdisjoint(listed):
            tables.append(file)
    return [file for file in tables if role_of(file.stem) == role] or tables


def _rows_about(
    examples: list[Example], file: Path, read: Reader, exclusions: Exclusions
) -> list[Example]:
    """Return the rows of a label file that describe one of the examples."""
    if file.suffix.lower() not in TABLE_SUFFIXES:
        raise DataError("Save it as a CSV with the columns `path` and `label`.")
    table = Table(file)
    if table.headed("confidence") is not None and table.headed("label") is None:
        raise DataError("It holds predictions: head a column `label` once it has been checked.")

    present = {_identity(example) for example in examples}
    rows = []
    missing = []
    for row in read(file, exclusions):
        if _identity(row) in present:
            rows.append(row)
        elif not row.files[0].exists():
            missing.append(row.name)
    if not rows:
        raise DataError("Its paths, which start from its folder, lead to none of the images.")
    if missing:
        log.warning("%s lists %d missing images, such as %s.", file, len(missing), missing[0])
    return rows


def _with_unlisted(file: Path, rows: list[Example], examples: list[Example]) -> list[Example]:
    log.info("%s lists %d of the %d images in the folder.", file, len(rows), len(examples))
    # The second frame of a pair is no example of its own.
    listed = {file_identity(frame) for row in rows for frame in row.files}
    return rows + [example for example in examples if _identity(example) not in listed]


def _count_classes(examples: list[Example]) -> int:
    return len({comparison_key(example.label) for example in examples if example.label} - {FOREIGN})


def _first_contradiction(pairs: list[tuple[Example, Example | None]]) -> Example | None:
    """Return a row whose label does not go with the class folder of its image.

    The file may call the classes otherwise, such as by number, if it has one label for each folder.
    """
    folders = {comparison_key(example.label) for example, _ in pairs if example.label}
    label_of_folder: dict[str, str] = {}
    folder_of_label: dict[str, str] = {}
    for example, row in pairs:
        if row is None or row.label is None or example.label is None:
            continue
        label = comparison_key(row.label)
        folder = comparison_key(example.label)
        label_of_folder.setdefault(folder, label)
        folder_of_label.setdefault(label, folder)

        names_another_folder = label in folders and label != folder
        folder_has_two_labels = label_of_folder[folder] != label
        label_has_two_folders = folder_of_label[label] != folder
        if names_another_folder or folder_has_two_labels or label_has_two_folders:
            return row
    return None


def _annotate(example: Example, row: Example | None) -> Example:
    if row is None:
        return example
    if row.label == FOREIGN:  # Under its folder's name, the image would become familiar.
        example = replace(example, label=FOREIGN, doubt=None)
    return replace(
        example,
        group=row.group or example.group,
        target=example.target if row.target is None else row.target,
        split=row.split or example.split,
    )


def _identity(example: Example) -> Hashable:
    return file_identity(example.files[0])
