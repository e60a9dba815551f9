"""Someone else's tensors against the engine's first iteration, and the slip that would give their numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.network import GATES, reorder
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import produced_at

TOLERANCES = {2: 5e-3, 4: 1e-5, 8: 1e-9}  # by item size; of a tensor's largest element
_ROUNDING_MARGIN = 8  # times what our own run in their precision is off by
_EXPLAINED = 4  # a cause must shrink the largest mismatch at least so many times
_CHEAP = 2e7  # multiplications in a forward pass; a larger model is not searched for a second cause that fits
_OTHER_LOSS = {"mse": "sse", "sse": "mse"}
_HANDED_IN = ("h_prev", "c_prev", "dy_pred")
_STEP_BY_STEP = ("f_gate", "i_gate", "g_gate", "o_gate", "c", "h")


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
    other_loss: tuple[str, str | None] | None = None  # a loss setting with which they match, or have this cause

    @property
    def parts_at(self) -> int:
        """The op of the first difference; START if there is none."""
        return min((row.gap.op for row in self.rows if row.gap), default=START)

    @property
    def first(self) -> Row | None:
        return next((row for row in self.rows if row.gap and row.gap.op == self.parts_at), None)


def compare(session: Session, arrays: Mapping[str, Any]) -> Comparison:
    arrays = {str(key): value for key, value in arrays.items()}
    trial = Trial.of(session.side_view(session.timeline, BEGINNING))
    with np.errstate(all="ignore"):
        found = _compare(trial, arrays, session.control)
        loss = _OTHER_LOSS.get(trial.training.loss) if session.engine.trains else None
        if loss and not found.causes and found.parts_at >= trial.schedule.index_of("loss"):
            other = _compare(replace(trial, training=replace(trial.training, loss=loss)), arrays, session.control)
            if other.first is None or other.causes:
                return replace(found, other_loss=(loss, other.causes[0].cause if other.causes else None))
    return found


def _compare(trial: Trial, arrays: Mapping[str, Any], control: Control) -> Comparison:
    """Our side runs in float64, so that only their rounding counts."""
    exact = replace(trial, dtype=np.float64)
    run = _finished(exact, control)
    given, notes = read_given(arrays, run)
    given = sorted((_at_its_stage(each, run, notes) for each in given), key=lambda each: each.ready_at(run))
    precision = min(precision_of(arrays, given), trial.dtype, key=lambda dtype: dtype.itemsize)
    rounded = run if precision == np.float64 else _finished(replace(trial, dtype=precision), control)
    found = Comparison([_row(each, run, rounded) for each in given], precision, notes, [])
    if found.first is None:
        return found
    if run.dropout_masks:
        notes.append("Dropout is on, and your masks are not ours: compare with dropout=0.")
    causes, tried = _causes(exact, found, control)
    return replace(found, causes=causes, tried=tried, factor=_common_factor(found.rows, run))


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
    tolerance = TOLERANCES[rounded.engine.dtype.itemsize]
    allowed = max(tolerance * max(scale, floor), _ROUNDING_MARGIN * rounding)
    slack = allowed * max(1, _largest(given.values) / scale) if scale else tolerance * _largest(given.values)
    gap = _first_gap(given, run, ours, gaps, allowed) if gaps.max() > allowed else None
    return Row(given, scale, allowed, slack, float(gaps.max()), gap)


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
    hypotheses = list(forward_slips(trial))
    if trial.engine.has_backward and (is_cache or first.gap.op >= schedule.index_of("dy_pred")):
        hypotheses[:0] = backward_slips(trial)
    if not any(row.given.name in ("h", "c", "y_pred") and row.gap is None for row in found.rows):
        hypotheses += state_resets(trial, parting)
    is_cheap = trial.engine.layout.size * trial.dataset.samples * schedule.steps < _CHEAP and schedule.steps < 500
    causes: dict[str, Hypothesis] = {}
    for done, hypothesis in enumerate(hypotheses):
        control.report("testing causes", done, len(hypotheses))
        if hypothesis.cause not in causes and _reproduces(trial, hypothesis, found.rows, (parting or 0) + 1):
            causes[hypothesis.cause] = hypothesis
            if not is_cheap:
                break
    return list(causes.values()), len({hypothesis.cause for hypothesis in hypotheses})


def _reproduces(trial: Trial, hypothesis: Hypothesis, rows: list[Row], early: int) -> bool:
    """The run goes only until it fails to give their numbers, which most do by the `early` step."""
    if hypothesis.stacking != GATES and not any(row.given.name in ("z", "dz") for row in rows):
        return False
    run = replace(trial, network=hypothesis.network or trial.network).begin(hypothesis.changes)
    schedule, worst = run.schedule, max(rows, key=lambda row: np.divide(row.largest, row.allowed) if row.gap else 0)
    for row in rows:
        given = row.given
        # What they handed in as an input or a cache may be as it should be, whatever their code then did with it.
        is_input = given.name in _HANDED_IN or (given.kind == "parameter" and given.stage == START)
        if is_input and row.gap is None:
            continue
        ready = given.ready_at(run)
        segment = schedule.segment_at(ready)
        if given.name in _STEP_BY_STEP and early < schedule.steps:
            run.advance(segment.index_of("h", early))
            ours = access.read(run, given.name, given.lane, early, START)
            real = run.tape.cells[given.lane].mask[early]
            gaps = np.abs(given.values[:, schedule.step_of(given.lane, early)] - ours)[real]
            if _largest(gaps) > row.slack:
                return False
        run.advance(segment.stop - 1 if given.kind == "frame" else ready)
        ours = given.ours(run)
        if given.name in ("z", "dz"):
            ours = reorder(ours.T, GATES, hypothesis.stacking).T
        allowed = min(row.slack, row.largest / _EXPLAINED if row is worst else np.inf)
        if given.gaps(run, ours).max() > allowed:
            return False
    return True


def _common_factor(rows: list[Row], run: Iteration) -> float | None:
    pairs = [(row, row.given.ours(run)) for row in rows if row.gap]
    row, ours = pairs[0]
    factor = float(np.divide(np.vdot(row.given.values, ours), np.vdot(ours, ours)))
    fits = all(row.given.gaps(run, factor * ours).max() <= row.allowed * abs(factor) for row, ours in pairs)
    return factor if fits and factor and sum(np.count_nonzero(ours) for _, ours in pairs) > 1 else None
