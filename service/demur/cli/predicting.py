"""What `demur predict` does with each result: it prints a row, and may copy the files."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from demur.cli.files import Input, copy_file
from demur.cli.printers import printer_for
from demur.errors import DemurError
from demur.schema import Answer

_OUTCOMES = ("accepted", "flagged", "unreadable")


def report_results(
    inputs: Sequence[Input],
    results: Iterable[Answer | DemurError],
    output_format: str,
    places: Mapping[Path, Path],
    copies: Path | None,
) -> Counter[str]:
    """Print each result as it comes, and return how many were accepted, flagged and unreadable.

    Args:
        inputs: The files of each result.
        results: One for each input.
        output_format: `table`, `csv` or `json`.
        places: Where each file's copy belongs, under `copies`.
        copies: The folder for the flagged files, if they are to be copied.

    Raises:
        DemurError: A copy cannot be written.
    """
    names = [" + ".join(map(str, files)) for files in inputs]
    printer = printer_for(output_format, names)
    # Rows on a terminal are progress enough, and a bar would get in their way.
    quiet = sys.stdout.isatty() or not sys.stderr.isatty()
    progress = tqdm(results, total=len(inputs), unit=" images", disable=quiet, leave=False)

    counts: Counter[str] = Counter()
    for files, name, result in zip(inputs, names, progress, strict=True):
        outcome = _outcome(result)
        counts[outcome] += 1
        if copies is not None and outcome == "flagged":
            for file in files:
                copy_file(file, copies / places[file])
        printer.print_row(name, result)

    if len(inputs) > 1:
        totals = [f"{counts[outcome]:,} {outcome}" for outcome in _OUTCOMES]
        print(", ".join(totals), file=sys.stderr)
    return counts


def _outcome(result: Answer | DemurError) -> str:
    if isinstance(result, DemurError):
        return "unreadable"
    return "flagged" if result["outlier"] else "accepted"
