"""What every reader of tables returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lstmdbg.model.arrays import Array


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Array | None = None  # float64, NaN where missing; None unless the column holds numbers
    left_out: str = ""  # why it is no input unless asked for
    error: str = ""  # why it cannot be used, though it should be


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    columns: list[Column]
    places: Array  # where each row is in the file, counting from 1
    unit: str = "line"


def distinct(names: Iterable[str]) -> list[str]:
    """A column with no name goes by its position, from 1; a repeated name gets its position added."""
    seen: dict[str, None] = {}
    for position, given in enumerate(names, 1):
        name = " ".join(given.split()) or str(position)
        while name in seen:
            name = f"{name}_{position}"
        seen[name] = None
    return list(seen)
