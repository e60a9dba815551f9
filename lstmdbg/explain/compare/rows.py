"""How far one of their tensors is from ours, and whether rounding accounts for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lstmdbg.explain.compare.theirs import Given
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import produced_at

TOLERANCES = {2: 5e-3, 4: 1e-5, 8: 1e-9}  # by item size; of a tensor's largest element
_ROUNDING_MARGIN = 8  # times what our own run in their precision is off by


class Gap(NamedTuple):
    """The first element of a tensor that differs, in the order of computation."""

    op: int
    t: int | None
    element: tuple[int, ...]
    theirs: float
    ours: float


@dataclass(frozen=True)
class Row:
    given: Given
    scale: float  # our largest element
    allowed: float
    slack: float  # allowed to a hypothesis: rounding grows with the numbers, which a slip may have made larger
    largest: float  # difference
    gap: Gap | None  # None if it matches

    @property
    def parts_at(self) -> int:
        """The op of the first difference; START if there is none."""
        return self.gap.op if self.gap else START

    @property
    def error(self) -> float:
        return self.largest / self.scale if self.scale else np.inf if self.largest else 0.0


def first_difference(rows: list[Row]) -> Row | None:
    """In the order of computation."""
    return min((row for row in rows if row.gap), key=lambda row: row.parts_at, default=None)


def largest_of(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def row_of(given: Given, run: Iteration, rounded: Iteration) -> Row:
    ours = given.ours(run)
    scale, gaps = largest_of(given.gaps(run, ours, np.zeros_like(ours))), given.gaps(run, ours)
    # A bias's gradient is a sum that may cancel, while its terms' rounding does not.
    floor = given.factor * largest_of(run.gradients.flat) / 100 if given.kind == "gradient" and ours.size < 4 else 0
    rounding = largest_of(given.gaps(run, ours, given.ours(rounded)))
    tolerance = TOLERANCES[rounded.engine.dtype.itemsize]
    allowed = max(tolerance * max(scale, floor), _ROUNDING_MARGIN * rounding)
    slack = allowed * max(1, largest_of(given.values) / scale) if scale else tolerance * largest_of(given.values)
    gap = _first_gap(given, run, ours, gaps, allowed) if gaps.max() > allowed else None
    return Row(given, scale, allowed, slack, float(gaps.max()), gap)


def _first_gap(given: Given, run: Iteration, ours: Array, gaps: Array, allowed: float) -> Gap:
    schedule, op, t = run.schedule, given.ready_at(run), None
    if given.is_by_step(run):
        times = np.flatnonzero((gaps > allowed).swapaxes(0, 1).reshape(schedule.steps, -1).any(axis=1)).tolist()
        op, t = min((produced_at(schedule, given.name, given.lane, schedule.step_of(given.lane, t)), t) for t in times)
        gaps = np.where((np.arange(schedule.steps) == t).reshape(-1, *[1] * (gaps.ndim - 2)), gaps, 0)
    element = tuple(int(n) for n in np.unravel_index(gaps.argmax(), gaps.shape))
    return Gap(op, t, element, float(given.values[element]), float(ours[element]))
