"""Read the answers that were served, as the tables of `--review-dir` recorded them."""

from dataclasses import dataclass
from pathlib import Path

from demur.datasets.joining import Data, parts_of
from demur.datasets.rows import TABLE_SUFFIXES
from demur.datasets.tables import Table


@dataclass(frozen=True)
class ServedAnswer:
    """A row of a review table."""

    image: str
    predicted: str
    confidence: str
    accepted: bool
    version: str
    options: str
    damaged: bool
    """Release 0.1.0 could join two rows on a full disk, and then their cells mean nothing."""


def read_served_answers(data: Data) -> list[ServedAnswer]:
    """Return the rows of those sets that are review tables.

    Raises:
        DataError: A table cannot be read.
    """
    answers = []
    for part in parts_of(data):
        if isinstance(part, list):
            continue
        path = Path(part)
        if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
            continue
        table = Table(path)
        if table.all_headed("reasons") and table.all_headed("version"):
            answers += [_answer(table, cells) for _, cells in table.body]
    return answers


def _answer(table: Table, cells: list[str]) -> ServedAnswer:
    def cell(heading: str) -> str:
        return table.cell(cells, table.headed(heading))

    surplus_cells = cells[len(table.header) :]
    return ServedAnswer(
        image=str(table.beside(table.cell(cells, table.file))),
        predicted=cell("predicted"),
        confidence=cell("confidence"),
        accepted=not cell("reasons"),
        version=cell("version"),
        options=cell("options"),
        damaged=any(surplus_cells) or not cell("version"),
    )
