"""CSV and its kin, read in stretches so that only the numbers are kept."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.source import Report
from lstmdbg.formats.tables.cells import is_number, read_number
from lstmdbg.formats.tables.layout import SEPARATORS, Layout, find_layout, fit, is_comment, kind_of, split
from lstmdbg.formats.tables.table import Column, Table, distinct, numeric_column
from lstmdbg.limits import TABLE_BYTES, check_bytes
from lstmdbg.model.arrays import Array
from lstmdbg.wording import counted, listed

DELIMITED = (".csv", ".tsv", ".tab")

_HEAD_LINES, _HEAD_CHARACTERS, _LONGEST_LINE = 500, 2**16, 2**20
_CELLS_PER_STRETCH = 2**14
_FOOTER_ROWS = 30
_PROBES = 16
_SUMMARY = re.compile(r"\s*(grand )?(totals?|sum|mean|average)\s*:?\s*", re.IGNORECASE)


class _ColumnReader:
    def __init__(self, name: str, mark: str | None) -> None:
        self.name, self.mark = name, mark
        self.parts: list[Array] = []
        self.numbers, self.words = 0, 0
        self.stray: tuple[int, str] | None = None  # the first cell that cannot be read, and its line

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        values = self._plain(cells)
        if values is None:
            values = self._one_by_one(cells, lines)
        if values is not None:
            self.numbers += int(np.count_nonzero(~np.isnan(values)))
            if self.stray is None:
                self.parts.append(values)

    def _plain(self, cells: Sequence[str]) -> Array | None:
        text = "\n".join(cells)
        if "_" in text or (self.mark == "comma" and "." in text):
            return None
        try:
            plain = (cell.replace(",", ".") for cell in cells) if self.mark == "comma" else cells
            return np.fromiter(map(float, plain), float, len(cells))
        except ValueError:
            return None

    def _one_by_one(self, cells: Sequence[str], lines: Sequence[int]) -> Array | None:
        if all(kind_of(cell) in ("word", "date") for cell in cells[:: max(1, len(cells) // _PROBES)]):
            self.words, self.stray = self.words + len(cells), self.stray or (lines[0], cells[0])
            return None
        known = {cell: read_number(cell, self.mark) for cell in set(cells)}
        if None in known.values():
            strays = [(line, cell) for line, cell in zip(lines, cells, strict=True) if known[cell] is None]
            other_mark = sum(kind_of(cell) == "number" for _, cell in strays)
            self.numbers, self.words = self.numbers + other_mark, self.words + len(strays) - other_mark
            self.stray = self.stray or strays[0]
        return np.array([known[cell] for cell in cells], float)

    def column(self, path: Path, is_index: bool) -> Column:
        if self.stray is None:
            return numeric_column(self.name, np.concatenate(self.parts), is_index)
        line, cell = self.stray
        if self.words > self.numbers:
            return Column(self.name, left_out=f"text, such as {cell[:20]!r}")
        advice = "mend it, write NA, or choose other columns with columns="
        if is_number(cell):
            advice = "say which mark it has, with decimal=point or decimal=comma"
        return Column(
            self.name, error=f"{path}, line {line}, column {self.name}: cannot read {cell[:40]!r} as a number; {advice}"
        )


def read_delimited(path: Path, decimal: str | None, or_prose: bool, report: Report) -> Table | None:
    """With `or_prose`, None for a file that is no table."""
    check_bytes(str(path), path.stat().st_size, TABLE_BYTES, "save it as a .npy array, which is mapped")
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        head = file.readlines(_HEAD_CHARACTERS)
        head += islice(file, max(0, _FOOTER_ROWS - len(head)))
        start = "".join(head)[:_HEAD_CHARACTERS]
        if start.count("\0") + start.count("\ufffd") > len(start) / 4:
            raise LstmdbgError(f"{path} is not UTF-8 text; data is .npy, .npz, .parquet, or a table or text in UTF-8")
        try:
            layout = find_layout([line[:_LONGEST_LINE] for line in head[:_HEAD_LINES]], decimal, or_prose)
            if layout is None and or_prose:
                return None
            if layout is None:
                raise LstmdbgError(
                    f"down to line {min(len(head), _HEAD_LINES)}: found no rows with a column of numbers"
                )
            lines = islice(chain(head, file), layout.first_line - 1, None)
            return _read_rows(path, split(lines, layout.separator, layout.first_line, strict=True), layout, report)
        except LstmdbgError as error:
            raise LstmdbgError(f"{path}, {error}") from None


def _read_rows(path: Path, rows: Iterator[tuple[int, list[str]]], layout: Layout, report: Report) -> Table:
    names = [*layout.header.cells] if layout.header else [""] * len(layout.kinds)
    while len(names) > len(layout.kinds) and not names[-1].strip():
        names.pop()
    readers = [_ColumnReader(name, layout.mark) for name in distinct(names)]
    places, blank, others = array("q"), list[int](), [row.line for row in layout.titles]
    for stretch in _stretches(rows, layout, blank, others):
        lines, cells = zip(*stretch, strict=True)
        if set(map(len, cells)) != {len(names)}:
            cells = tuple(_to_width(line, row, len(names), len(layout.kinds)) for line, row in stretch)
        places.extend(lines)
        for reader, column in zip(readers, zip(*cells, strict=True), strict=True):
            reader.add(column, lines)
    if not places:
        raise LstmdbgError(f"line {layout.first_line}: there are no rows of data")

    form = [f"header on line {layout.header.line}" if layout.header else "no header"]
    form += [f"separated by {SEPARATORS[layout.separator]}"] * (len(names) > 1 and layout.separator != ",")
    form += ["decimal comma"] * (layout.mark == "comma")
    report.found(f"{path.name}: {counted(len(places), 'row')}, {', '.join(form)}")
    if mangled := [name for name in names if "\ufffd" in name]:
        report.left_out(f"bytes that are not UTF-8, in the names {listed(mangled)}; save {path.name} as UTF-8")
    if others:
        report.left_out(f"titles, comments or totals, on line {listed(sorted(others))}")
    if inside := [line for line in blank if line < places[-1]]:
        report.left_out(f"{counted(len(inside), 'blank row')}, on line {listed(inside)}")
    has_index = layout.header is not None and names[0].strip() in ("", "Unnamed: 0")
    columns = [reader.column(path, has_index and reader is readers[0]) for reader in readers]
    return Table(path, columns, np.asarray(places))


def _stretches(
    rows: Iterator[tuple[int, list[str]]], layout: Layout, blank: list[int], others: list[int]
) -> Iterator[list[tuple[int, list[str]]]]:
    """The rows of data. The lines of the rest go to `blank` and `others`."""
    size = max(_CELLS_PER_STRETCH // len(layout.kinds), 4 * _FOOTER_ROWS)
    stretch: list[tuple[int, list[str]]] = []
    for row in rows:
        line, cells = row
        # With one column, "" in quotes is how a missing value is told from a blank line.
        if not "".join(cells).strip() and (cells != [""] or len(layout.kinds) > 1):
            blank.append(line)
        elif is_comment(cells):
            others.append(line)
        else:
            stretch.append(row)
            if len(stretch) > size:
                yield stretch[:-_FOOTER_ROWS]
                del stretch[:-_FOOTER_ROWS]
    for _ in range(_FOOTER_ROWS):
        if len(stretch) > 1 and _is_footer(stretch, layout):
            others.append(stretch.pop()[0])
    if stretch:
        yield stretch


def _is_footer(rows: list[tuple[int, list[str]]], layout: Layout) -> bool:
    """Whether the last row is a note in the first column, or a total."""
    cells = rows[-1][1]
    label = next((cell for cell in cells if cell.strip()), "")
    if _SUMMARY.fullmatch(label):
        return not any(label in other for _, other in rows[:-1])
    if len(layout.kinds) == 1:
        return label.startswith("```")
    return fit(cells, layout.kinds) == "words" and not "".join(cells[len(layout.kinds) - 1 :]).strip()


def _to_width(line: int, cells: list[str], width: int, least: int) -> list[str]:
    if len(cells) < least or "".join(cells[width:]).strip():
        raise LstmdbgError(f"line {line}: it has {counted(len(cells), 'field')}, but the table has {width}")
    return cells[:width] + [""] * (width - len(cells))
