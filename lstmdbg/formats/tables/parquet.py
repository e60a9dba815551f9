"""Parquet, through DuckDB."""

import glob
from pathlib import Path

import numpy as np

from lstmdbg.formats.containers import reading
from lstmdbg.formats.source import Report
from lstmdbg.formats.tables.table import Column, Table, column_names, numeric_column
from lstmdbg.limits import TABLE_BYTES, check_bytes
from lstmdbg.wording import counted

_OFFLINE = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}
_NUMERIC = ("int", "integer", "float", "double", "decimal", "boolean")


def read_parquet(path: Path, report: Report) -> Table:
    import duckdb

    with reading(path, "Parquet"), duckdb.connect(config={**_OFFLINE}) as database:
        file = database.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False)
        rows, names, kinds = len(file), column_names(file.columns), [kind.id for kind in file.types]
        numeric = [k for k, kind in enumerate(kinds) if kind.endswith(_NUMERIC)]
        check_bytes(f"{path}, unpacked,", 8 * rows * (len(numeric) + 1), TABLE_BYTES)
        selected = ", ".join(f"#{k + 1}::DOUBLE AS c{k}" for k in numeric)
        values = file.select(selected).fetchnumpy() if numeric else {}
    columns = []
    for k, (name, kind) in enumerate(zip(names, kinds, strict=True)):
        if f"c{k}" in values:
            columns.append(numeric_column(name, np.ma.filled(values[f"c{k}"], np.nan), name == "__index_level_0__"))
        else:
            columns.append(Column(name, left_out="text" if kind == "varchar" else kind))
    report.found(f"{path.name}: {counted(rows, 'row')}")
    return Table(path, columns, np.arange(1, rows + 1), "row")
