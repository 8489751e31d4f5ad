"""What an evaluation of any task yields."""

from abc import abstractmethod
from typing import NamedTuple

from pydantic import Field

from demur.bundle.manifest import Record
from demur.evaluation.promises import Promise
from demur.schema import ModelId
from demur.system.text import percent, printable, table
from demur.tasks.summary import Table


class Figures(NamedTuple):
    """Results for a person to read."""

    sentences: list[str]
    tables: list[Table]

    def as_text(self) -> str:
        """Lay them out for a terminal."""
        paragraph = "\n".join(map(printable, self.sentences))
        return "\n\n".join([paragraph, *map(table, self.tables)])


class Evaluation(Record):
    """The figures that every task has."""

    model: ModelId
    images: int
    """The familiar images that were measured."""
    unfamiliar: float
    """The share of them that was called unfamiliar."""
    promises: list[Promise] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)

    @property
    def failed(self) -> bool:
        """Whether the bundle should not be put into service."""
        return any(promise.verdict == "broken" for promise in self.promises)

    @property
    def subject(self) -> str:
        """What was measured on what, in words."""
        return f"{self.model['name']} {self.model['version']} on {self.images:,} familiar images"

    @abstractmethod
    def figures(self) -> Figures:
        """Return the results in sentences and tables."""

    def promise_table(self) -> Table:
        """Return each promise beside what was measured."""
        rows: Table = [("Promise", "promised", "measured", "images", "")]
        for promise in self.promises:
            promised = f"at most {percent(promise.promised)}"
            measured = percent(promise.measured)
            rows.append((promise.name, promised, measured, f"{promise.images:,}", promise.verdict))
        return rows


def without_empty(tables: list[Table]) -> list[Table]:
    """Return the tables that have more than their headings."""
    return [rows for rows in tables if len(rows) > 1]
