"""Someone else's tensors against the engine's first iteration, and the slip that would give their numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lstmdbg.debugger.control import Control
from lstmdbg.debugger.session import Session
from lstmdbg.debugger.timeline import BEGINNING
from lstmdbg.explain.compare.backward_slips import backward_slips
from lstmdbg.explain.compare.forward_slips import forward_slips, state_resets
from lstmdbg.explain.compare.hypothesis import Hypothesis
from lstmdbg.explain.compare.theirs import Given, precision_of, read_given
from lstmdbg.explain.trial import Trial
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.network import GATES, reorder
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import produced_at

TOLERANCES = {2: 5e-3, 4: 1e-5, 8: 1e-9}  # by item size; of a tensor's largest element
_ROUNDING_MARGIN = 8  # times what our own run in their precision is off by
_EXPLAINED = 4  # a cause must shrink the largest mismatch at least so many times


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
    largest: float  # difference
    gap: Gap | None  # None if it matches

    @property
    def error(self) -> float:
        return self.largest / self.scale if self.scale else np.inf if self.largest else 0.0


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]  # in the order of computation
    precision: np.dtype[Any]
    notes: list[str]
    causes: list[Hypothesis]  # one for each cause that reproduces all their numbers
    tried: int = 0
    factor: float | None = None  # if all that differs is ours times this

    @property
    def first(self) -> Row | None:
        return min((row for row in self.rows if row.gap), key=lambda row: row.gap or (), default=None)


def compare(session: Session, arrays: Mapping[str, Any]) -> Comparison:
    """Our side runs in float64, so that only their rounding counts."""
    arrays = {str(key): value for key, value in arrays.items()}
    trial = replace(Trial.of(session.side_view(session.timeline, BEGINNING)), dtype=np.float64)
    with np.errstate(all="ignore"):
        run = _finished(trial, session.control)
        given, notes = read_given(arrays, run)
        given = sorted((_at_its_stage(each, run, notes) for each in given), key=lambda each: each.ready_at(run))
        precision = min(precision_of(arrays, given), session.engine.dtype, key=lambda dtype: dtype.itemsize)
        rounded = run if precision == np.float64 else _finished(replace(trial, dtype=precision), session.control)
        rows = [_row(each, run, rounded) for each in given]
        found = Comparison(rows, precision, notes, [])
        if found.first is None:
            return found
        if run.dropout_masks:
            notes.append("Dropout is on, and your masks are not ours: compare with dropout=0.")
        causes, tried = _causes(trial, found, session.control)
        return replace(found, causes=causes, tried=tried, factor=_common_factor(rows, run))


def _finished(trial: Trial, control: Control) -> Iteration:
    control.check()
    run = trial.begin()
    run.advance(run.schedule.last)
    return run


def _at_its_stage(given: Given, run: Iteration, notes: list[str]) -> Given:
    """Weights may be those after the update, and gradients clipped."""
    if given.kind not in ("parameter", "gradient"):
        return given
    late = replace(given, stage=run.schedule.last)
    if not late.gaps(run, late.ours(run)).sum() < 0.9 * given.gaps(run, given.ours(run)).sum():
        return given
    notes.append(
        f"{given.key} is compared with ours after {'the update' if given.kind == 'parameter' else 'clipping'}."
    )
    return late


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _row(given: Given, run: Iteration, rounded: Iteration) -> Row:
    ours = given.ours(run)
    scale, gaps = _largest(given.gaps(run, ours, np.zeros_like(ours))), given.gaps(run, ours)
    # A bias's gradient is a sum that may cancel, while its terms' rounding does not.
    floor = _largest(run.gradients.flat) / 100 if given.kind == "gradient" and ours.size < 4 else 0
    rounding = _largest(given.gaps(run, ours, given.ours(rounded)))
    allowed = max(TOLERANCES[rounded.engine.dtype.itemsize] * max(scale, floor), _ROUNDING_MARGIN * rounding)
    largest = float(gaps.max())
    return Row(
        given, scale, allowed, largest, _first_gap(given, run, ours, gaps, allowed) if largest > allowed else None
    )


def _first_gap(given: Given, run: Iteration, ours: Array, gaps: Array, allowed: float) -> Gap:
    schedule, op, t = run.schedule, given.ready_at(run), None
    if given.kind == "frame" or (given.kind == "once" and ours.ndim > 1 and run.head.all_steps):
        times = np.flatnonzero((gaps > allowed).swapaxes(0, 1).reshape(schedule.steps, -1).any(axis=1)).tolist()
        op, t = min((produced_at(schedule, given.name, given.lane, schedule.step_of(given.lane, t)), t) for t in times)
        gaps = np.where((np.arange(schedule.steps) == t).reshape(-1, *[1] * (gaps.ndim - 2)), gaps, 0)
    element = tuple(int(n) for n in np.unravel_index(gaps.argmax(), gaps.shape))
    return Gap(op, t, element, float(given.values[element]), float(ours[element]))


def _causes(trial: Trial, found: Comparison, control: Control) -> tuple[list[Hypothesis], int]:
    first, schedule = found.first, trial.schedule
    assert first is not None and first.gap is not None
    parting = None if first.gap.t is None else schedule.step_of(first.given.lane, first.gap.t)
    is_cache = first.given.name in ("h_prev", "c_prev")
    backward = trial.engine.has_backward and (is_cache or first.gap.op >= schedule.index_of("dy_pred"))
    hypotheses = list(
        chain(backward_slips(trial) if backward else (), forward_slips(trial), state_resets(trial, parting))
    )
    causes: dict[str, Hypothesis] = {}
    for done, hypothesis in enumerate(hypotheses):
        control.report("testing causes", done, len(hypotheses))
        if hypothesis.cause not in causes and _reproduces(trial, hypothesis, found.rows):
            causes[hypothesis.cause] = hypothesis
    return list(causes.values()), len({hypothesis.cause for hypothesis in hypotheses})


def _reproduces(trial: Trial, hypothesis: Hypothesis, rows: list[Row]) -> bool:
    """The run goes only as far as their first tensor that it fails to give."""
    if hypothesis.stacking != GATES and not any(row.given.name in ("z", "dz") for row in rows):
        return False
    run = replace(trial, network=hypothesis.network or trial.network).begin(hypothesis.changes)
    worst = max(rows, key=lambda row: np.divide(row.largest, row.allowed) if row.gap else 0)
    for row in rows:
        given = row.given
        # What they handed in as an input or a cache may be as it should be, whatever their code then did with it.
        is_input = given.name in ("h_prev", "c_prev", "dy_pred") or (given.kind == "parameter" and given.stage == START)
        if is_input and row.gap is None:
            continue
        run.advance(given.ready_at(run))
        ours = given.ours(run)
        if given.name in ("z", "dz"):
            ours = reorder(ours.T, GATES, hypothesis.stacking).T
        allowed = row.allowed * max(1, np.divide(_largest(ours), row.scale) if row.scale else 1)
        allowed = allowed or TOLERANCES[4] * _largest(ours)
        if given.gaps(run, ours).max() > (min(allowed, row.largest / _EXPLAINED) if row is worst else allowed):
            return False
    return True


def _common_factor(rows: list[Row], run: Iteration) -> float | None:
    pairs = [(row, row.given.ours(run)) for row in rows if row.gap]
    row, ours = pairs[0]
    factor = float(np.divide(np.vdot(row.given.values, ours), np.vdot(ours, ours)))
    fits = all(row.given.gaps(run, factor * ours).max() <= row.allowed * abs(factor) for row, ours in pairs)
    return factor if fits and factor and sum(np.count_nonzero(ours) for _, ours in pairs) > 1 else None
