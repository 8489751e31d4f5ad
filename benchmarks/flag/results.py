"""Tables of means."""

from collections import defaultdict

import numpy as np

from demur.system.text import table


class Results:
    """A table in which each cell is the mean of what was added to it.

    Args:
        title: Printed above it.
        style: The format of a cell.
    """

    def __init__(self, title: str, style: str = ".1%") -> None:
        self._title = title
        self._style = style
        self._rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, row: str, column: str, value: float) -> None:
        """Add one measurement to a cell."""
        self._rows[row][column].append(value)

    def show(self) -> None:
        """Print the table."""
        columns = list(dict.fromkeys(column for row in self._rows.values() for column in row))
        body = []
        for name, row in self._rows.items():
            body.append([name, *(self._mean(row[column]) for column in columns)])
        print(f"\n{self._title}\n{table([['', *columns], *body])}", flush=True)

    def show_with_means(self) -> None:
        """Print the table, with the mean of each row's cells as its last column."""
        for row in self._rows.values():
            row["mean"] = [float(np.mean(values)) for values in row.values()]
        self.show()

    def _mean(self, values: list[float]) -> str:
        return format(np.mean(values), self._style) if values else ""
