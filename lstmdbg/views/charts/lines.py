"""Line plots in braille dots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lstmdbg.model.arrays import Array
from lstmdbg.views.charts.rows import Ink, Row, Span, merged, short, spread, width_of
from lstmdbg.views.charts.scales import ALARM
from lstmdbg.views.text import FAINT, one_line

COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
_MARKERS = "⣿+ox#%"  # without colour, all lines but the first are drawn with a character
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_BRAILLE = 0x2800
_LOG_RATIO, _MINOR_RATIO = 100, 1000


class Series(NamedTuple):
    label: str
    y: Array
    x: Array | None = None  # ascending; by default 0, 1, 2, ...
    minor: bool = False  # it is cut off where it would flatten the others


def line_plot(
    series: Sequence[Series],
    x_label: str,
    width: int,
    height: int,
    ink: Ink,
    log: bool | None = None,
    cursor: int | None = None,
    x_range: tuple[int, int] | None = None,
    y_range: tuple[float, float] | None = None,
) -> list[Row]:
    """The first series lies on top. The scale is logarithmic, unless told, where values span two decades."""
    xs = [np.arange(len(each.y)) if each.x is None else each.x for each in series]
    ys = [np.asarray(each.y, float) for each in series]
    everything = np.concatenate(ys)
    major = np.concatenate([y[np.isfinite(y)] for y, each in zip(ys, series, strict=True) if not each.minor])
    ceiling = _MINOR_RATIO * float(major.max(initial=0)) or np.inf
    finite = np.minimum(everything[np.isfinite(everything)], ceiling)
    if log is None:
        log = bool(finite.size and 0 < finite.min() < finite.max() / _LOG_RATIO)
    shown = finite[finite > 0] if log else finite
    low, high = y_range or ((float(shown.min()), float(shown.max())) if shown.size else (1.0, 1.0))
    first, last = x_range or (
        min((x[0] for x in xs if len(x)), default=0),
        max((x[-1] for x in xs if len(x)), default=0),
    )
    tall = max(1, height - 3)
    ticks = _ticks(low, high, log, tall) if shown.size else {}
    if high == ceiling and 0 in ticks:
        ticks[0] = f"≥{ticks[0]}"
    margin = max(map(len, ticks.values()), default=0) + 2
    wide = max(1, width - margin)

    def column(x: Array | int) -> Array:
        return np.rint((x - first) / max(last - first, 1) * (2 * wide - 1)).astype(int)

    glyphs, styles = np.full((tall, wide), ord(" ")), np.zeros((tall, wide), int)
    names = [FAINT, *COLOURS, ALARM]
    if cursor is not None and first <= cursor <= last:
        glyphs[:, column(cursor) // 2] = ord("┊")
    for number in reversed(range(len(series))):
        dots = _dots(column(xs[number]), _shares(ys[number], low, high, log), tall, wide)
        plain = ink == "none" and number % len(COLOURS)
        np.copyto(glyphs, ord(_MARKERS[plain]) if plain else _BRAILLE + dots, where=dots > 0)
        styles[dots > 0] = 1 + number % len(COLOURS)
    for x, y in zip(xs, ys, strict=True):
        for bad, glyph in ((np.isinf(y), "∞"), (np.isnan(y), "N")):
            glyphs[0, column(x[bad]) // 2], styles[0, column(x[bad]) // 2] = ord(glyph), len(names) - 1

    rows = [_legend(series, ink, log, width)]
    for row, (codes, numbers) in enumerate(zip(glyphs.tolist(), styles.tolist(), strict=True)):
        axis = f"{ticks[row]} ┤" if row in ticks else "│"
        rows.append(
            [
                Span(axis.rjust(margin), FAINT),
                *merged(zip(map(chr, codes), map(names.__getitem__, numbers), strict=True)),
            ]
        )
    left = f"{first:,}".ljust((wide - len(x_label)) // 2 - 1) + " " + x_label
    labels = spread([Span(left, FAINT)], [Span(f"{last:,}", FAINT)] * bool(last > first), wide)
    return [*rows, [Span("└".rjust(margin) + "─" * wide, FAINT)], [Span(" " * margin), *labels]]


def _legend(series: Sequence[Series], ink: Ink, log: bool, width: int) -> Row:
    row: Row = []
    for number, each in enumerate(series):
        marker = _MARKERS[number % len(COLOURS)] if ink == "none" else "━"
        row += [Span(f"{marker} ", COLOURS[number % len(COLOURS)]), Span(f"{one_line(each.label)}  ")]
    return spread(row, [Span("log scale" if width - width_of(row) > 9 else "log", FAINT)] * log, width)


def _shares(y: Array, low: float, high: float, log: bool) -> Array:
    """From 0 at the bottom to 1 at the top; NaN where there is nothing to draw. A log scale's floor takes zeros."""
    with np.errstate(all="ignore"):
        if log:
            y, low, high = np.log10(np.maximum(y, low)), np.log10(low), np.log10(high)
        shares = (y / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else np.full(len(y), 0.5)
    return np.where(np.isfinite(y), np.clip(shares, 0, 1), np.nan)


def _ticks(low: float, high: float, log: bool, tall: int) -> dict[int, str]:
    """Labels by row, with as many digits as tell the ends apart."""
    if low == high or tall == 1:
        return {tall // 2: short(high)}
    ticks = {}
    for row in {0, tall - 1, *range(4, tall - 3, 4)}:
        share = 1 - row / (tall - 1)
        value = low ** (1 - share) * high**share if log else low * (1 - share) + high * share
        ticks[row] = short(value) if short(low) != short(high) else f"{value:.7g}"
    return ticks


def _dots(columns: Array, shares: Array, tall: int, wide: int) -> Array:
    """Each character's dots. A column spans all the values that fall in it, so no spike is lost."""
    heights = (1 - shares) * (4 * tall - 1)
    if not len(heights):
        return np.zeros((tall, wide), int)
    edges = np.interp(np.arange(2 * wide + 1) - 0.5, columns, heights, left=np.nan, right=np.nan)
    top, bottom = np.fmin(edges[:-1], edges[1:]), np.fmax(edges[:-1], edges[1:])
    starts = np.flatnonzero(np.diff(columns, prepend=-1))
    at = columns[starts]
    top[at] = np.fmin(top[at], np.fmin.reduceat(heights, starts))
    bottom[at] = np.fmax(bottom[at], np.fmax.reduceat(heights, starts))
    rows = np.arange(4 * tall)[:, None]
    lit = (rows >= np.rint(top)) & (rows <= np.rint(bottom))
    return np.einsum("yjxi,ji->yx", lit.reshape(tall, 4, wide, 2), _DOTS)
