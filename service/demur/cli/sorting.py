"""`demur predict`: score files, print a row for each, and copy the doubtful ones."""

import csv
import filecmp
import itertools
import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from demur.datasets.folders import image_files
from demur.errors import DataError, DemurError
from demur.schema import Answer, failure
from demur.system.atomic import atomic_file
from demur.system.text import printable, spreadsheet_safe

_COLUMNS = ("file", "answer", "confidence", "outlier", "reasons", "familiarity", "set", "error")
_WIDEST = 60

Record = dict[str, Any]


def find_files(paths: list[Path], copies: Path | None) -> dict[Path, Path]:
    """Each file, and its place under the folder that was named. Earlier copies are passed over."""
    files, skipped = {}, copies and copies.resolve()
    for path in paths:
        if not path.is_dir():
            files[path] = Path(path.name)
            continue
        found = image_files(path)
        if skipped and skipped.is_relative_to(path.resolve()):
            inner = path / skipped.relative_to(path.resolve())
            found = [file for file in found if not file.is_relative_to(inner)]
        if not found:
            raise DataError(
                f"There are no images in {path}, outside --copy-outliers."
                if copies
                else f"There are no images in {path}."
            )
        files |= {file: Path(*file.parts[len(path.parts) :]) for file in found}
    return files


def in_frames(files: Iterable[Path], frames: int) -> list[tuple[Path, ...]]:
    try:
        return list(zip(*[iter(files)] * frames, strict=True))
    except ValueError:
        raise DataError("This model takes frames in pairs, but one file is left over.") from None


def report(
    inputs: list[tuple[Path, ...]],
    results: Iterable[Answer | DemurError],
    form: str,
    places: dict[Path, Path],
    copies: Path | None,
) -> int:
    """Returns how many could not be answered."""
    names, counts = [" + ".join(map(str, files)) for files in inputs], Counter[str]()

    def records() -> Iterator[Record]:
        # Rows on a terminal are progress enough, and a bar would get in their way.
        quiet = sys.stdout.isatty() or not sys.stderr.isatty()
        progress = tqdm(results, total=len(inputs), unit=" images", disable=quiet, leave=False)
        for files, name, result in zip(inputs, names, progress, strict=True):
            record: Record = {
                "file": name,
                **(failure(result) if isinstance(result, DemurError) else result),
            }
            counts[
                "unreadable"
                if "error" in record
                else "flagged"
                if record["outlier"]
                else "accepted"
            ] += 1
            if copies and record.get("outlier"):
                for file in files:
                    _copy(file, copies / places[file])
            yield record

    if form == "json":
        for record in records():
            print(json.dumps(record, default=lambda array: array.tolist()))
    elif form == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_COLUMNS)
        writer.writerows(map(_cells, records()))
    else:
        width = min(_WIDEST, max(map(len, names)))
        for record in records():
            print(printable(f"{record['file']:<{width}}  {_words(record)}"))
    if len(inputs) > 1:
        totals = (f"{counts[kind]:,} {kind}" for kind in ("accepted", "flagged", "unreadable"))
        print(", ".join(totals), file=sys.stderr)
    return counts["unreadable"]


def _answer(record: Record) -> str:
    if "class" in record:
        return str(record["class"])
    if record["mean"].ndim > 1:
        return "a dense output, which --json prints"
    rows = zip(
        record["mean"], record["interval"]["lower"], record["interval"]["upper"], strict=True
    )
    return "  ".join("{:.4g} ({:.4g} to {:.4g})".format(*row) for row in rows)


def _words(record: Record) -> str:
    if "error" in record:
        return f"error: {record['error']}"
    verdict = f"outlier ({', '.join(record['reasons'])})" if record["outlier"] else "ok"
    confidence = f"{record['confidence']:.3f}  " if "confidence" in record else ""
    members = f"  {{{', '.join(record['prediction_set'])}}}" if "prediction_set" in record else ""
    return f"{_answer(record):<16}  {confidence}{verdict}{members}"


def _cells(record: Record) -> list[str]:
    cells: dict[str, str] = {"file": record["file"], "error": record.get("error", "")}
    if "error" not in record:
        cells |= {
            "answer": _answer(record),
            "outlier": str(record["outlier"]).lower(),
            "reasons": " ".join(record["reasons"]),
            "set": "|".join(record.get("prediction_set", ())),
            "confidence": f"{record['confidence']:.6g}" if "confidence" in record else "",
            "familiarity": f"{record['familiarity']:.6g}",
        }
    return [spreadsheet_safe(printable(cells.get(column, ""))) for column in _COLUMNS]


def _copy(file: Path, wanted: Path) -> None:
    """A copy that was cut short is completed. Any other file of the same name gets a number."""
    numbered = (wanted.with_stem(f"{wanted.stem} ({n})") for n in itertools.count(2))
    try:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for place in itertools.chain([wanted], numbered):
            if not place.exists() or _is_truncated_copy(place, file):
                with atomic_file(place) as temporary:
                    shutil.copy2(file, temporary)
                return
            if filecmp.cmp(file, place, shallow=False):
                return
    except OSError as error:
        raise DemurError(f"Cannot copy {file} to {wanted}: {error.strerror}.") from error


def _is_truncated_copy(copy: Path, file: Path) -> bool:
    if not copy.is_file() or copy.stat().st_size >= file.stat().st_size:
        return False
    return file.read_bytes().startswith(copy.read_bytes())
