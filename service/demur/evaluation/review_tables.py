"""Read the answers that were served, as the tables of `--review-dir` recorded them."""

from dataclasses import dataclass

from demur.datasets.joining import Data, paths_in
from demur.datasets.rows import TABLE_SUFFIXES, Row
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
    for path in paths_in(data):
        if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
            continue
        table = Table(path)
        if table.all_headed("reasons") and table.all_headed("version"):
            answers += [_answer(table, row) for row in table.body]
    return answers


def _answer(table: Table, row: Row) -> ServedAnswer:
    def cell(heading: str) -> str:
        return row.cell(table.headed(heading))

    surplus_cells = row.cells[len(table.header) :]
    return ServedAnswer(
        image=str(table.beside(row.cell(table.file))),
        predicted=cell("predicted"),
        confidence=cell("confidence"),
        accepted=not cell("reasons"),
        version=cell("version"),
        options=cell("options"),
        damaged=any(surplus_cells) or not cell("version"),
    )
