"""The three formats in which `demur predict` prints a result."""

import csv
import json
import sys
from collections.abc import Sequence
from typing import Protocol

from demur.errors import DemurError
from demur.schema import Answer, failure
from demur.system.text import printable, spreadsheet_safe
from demur.tasks.presentation import presenter_for

_COLUMNS = ("file", "answer", "confidence", "outlier", "reasons", "familiarity", "set", "error")
_WIDEST_NAME = 60


class Printer(Protocol):
    """Writes results to standard output."""

    def print_row(self, name: str, result: Answer | DemurError) -> None:
        """Write the result for the file of this name."""


class TablePrinter:
    """Aligned lines for a person to read."""

    def __init__(self, names: Sequence[str]) -> None:
        self._width = min(_WIDEST_NAME, max(map(len, names)))

    def print_row(self, name: str, result: Answer | DemurError) -> None:
        words = f"error: {result}" if isinstance(result, DemurError) else _in_words(result)
        print(printable(f"{name:<{self._width}}  {words}"))


class CSVPrinter:
    """A table for a spreadsheet. It prints the headings at once."""

    def __init__(self) -> None:
        self._writer = csv.DictWriter(sys.stdout, _COLUMNS, lineterminator="\n")
        self._writer.writeheader()

    def print_row(self, name: str, result: Answer | DemurError) -> None:
        cells = {"error": str(result)} if isinstance(result, DemurError) else _in_cells(result)
        cells["file"] = name
        safe = {column: spreadsheet_safe(printable(text)) for column, text in cells.items()}
        self._writer.writerow(safe)


class JSONPrinter:
    """One JSON object a line, with every field of the answer."""

    def print_row(self, name: str, result: Answer | DemurError) -> None:
        fields = failure(result) if isinstance(result, DemurError) else result
        print(json.dumps({"file": name, **fields}, default=lambda array: array.tolist()))


def printer_for(output_format: str, names: Sequence[str]) -> Printer:
    """Return the printer of `json`, `csv` or `table`, for the files of these names."""
    if output_format == "json":
        return JSONPrinter()
    if output_format == "csv":
        return CSVPrinter()
    return TablePrinter(names)


def _in_words(answer: Answer) -> str:
    shown = presenter_for(answer).cells(answer)
    parts = [f"{shown['answer']:<16}"]
    if "confidence" in shown:
        parts.append(f"{shown['confidence']:.3f}")
    if answer["outlier"]:
        parts.append(f"outlier ({', '.join(answer['reasons'])})")
    else:
        parts.append("ok")
    if "set" in shown:
        parts.append("{" + ", ".join(shown["set"]) + "}")
    return "  ".join(parts)


def _in_cells(answer: Answer) -> dict[str, str]:
    shown = presenter_for(answer).cells(answer)
    cells = {
        "answer": shown["answer"],
        "outlier": str(answer["outlier"]).lower(),
        "reasons": " ".join(answer["reasons"]),
        "familiarity": f"{answer['familiarity']:.6g}",
    }
    if "confidence" in shown:
        cells["confidence"] = f"{shown['confidence']:.6g}"
    if "set" in shown:
        cells["set"] = "|".join(shown["set"])
    return cells
