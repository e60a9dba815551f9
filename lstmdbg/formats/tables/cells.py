"""Numbers and missing values as people write them."""

import math
import re

MARKS = ("point", "comma")

_MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "missing", "<na>", "\\n", "?", ".", "..", "..."]
) | {"-", "--", "–", "—", "#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?"}
_GROUPED = {
    "point": re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?"),
    "comma": re.compile(r"[-+]?[1-9]\d{0,2}([.'\s]\d{3})+(,\d*)?"),
}
_THOUSANDS = {"point": re.compile(r"[,'\s]"), "comma": re.compile(r"[.'\s]")}
_ACCOUNTANTS_MINUS = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def read_number(cell: str, mark: str | None) -> float | None:
    """NaN for a missing value, None for a word. With no known decimal mark, 1,234 is in doubt and no number."""
    if is_missing(cell):
        return math.nan
    text = cell.strip().replace("−", "-")
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    if negative := _ACCOUNTANTS_MINUS.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    if mark and _GROUPED[mark].fullmatch(text):
        text = _THOUSANDS[mark].sub("", text)
    if "_" in text or (mark == "comma" and "." in text):
        return None
    try:
        return float(text.replace(",", ".") if mark == "comma" else text)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return not is_missing(cell) and any(read_number(cell, mark) is not None for mark in MARKS)


def decimal_mark(cells: set[str]) -> str | None:
    """The mark that most cells need, if any needs one."""
    votes = sum(
        (read_number(cell, "point") is None) - (read_number(cell, "comma") is None)
        for cell in cells
        if "," in cell or "." in cell
    )
    return "comma" if votes > 0 else "point" if votes < 0 else None
