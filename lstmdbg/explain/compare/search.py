"""Running each hypothesis, to see whether it gives their numbers."""

from dataclasses import replace

import numpy as np

from lstmdbg.debugger.control import Control
from lstmdbg.explain.compare.backward_slips import backward_slips
from lstmdbg.explain.compare.conventions import Convention
from lstmdbg.explain.compare.forward_slips import forward_slips, state_resets
from lstmdbg.explain.compare.hypothesis import Hypothesis
from lstmdbg.explain.compare.rows import Row, largest_of
from lstmdbg.explain.compare.theirs import Given
from lstmdbg.explain.trial import Trial
from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.network import GATES, reorder
from lstmdbg.model.schedule import START

_EXPLAINED = 4  # a cause must shrink the worst mismatch at least so many times
_SMALL_PRODUCTS, _FEW_STEPS = 2e7, 500  # up to these, the search is thorough and goes on after a cause is found
_HANDED_IN = ("h_prev", "c_prev", "dy_pred")
_STEP_BY_STEP = ("f_gate", "i_gate", "g_gate", "o_gate", "c", "h")


def find_causes(
    trial: Trial, right: Iteration, rows: list[Row], first: Row, ways: list[Convention], control: Control
) -> tuple[list[tuple[Hypothesis, Convention]], int]:
    """For each cause that fits, a hypothesis and one of `ways`; and the number tried. `right` is the finished run."""
    assert first.gap is not None
    schedule, products = trial.schedule, trial.engine.layout.size * trial.dataset.samples * trial.dataset.steps
    parting = None if first.gap.t is None else schedule.step_of(first.given.lane, first.gap.t)
    thorough = products < _SMALL_PRODUCTS and schedule.steps < _FEW_STEPS
    hypotheses = list(forward_slips(trial))
    if trial.engine.has_backward and (first.given.name in _HANDED_IN or first.gap.op >= schedule.index_of("dy_pred")):
        hypotheses[:0] = backward_slips(trial)
    if not any(row.given.name in ("h", "c", "y_pred") and row.gap is None for row in rows):
        hypotheses += state_resets(trial, parting, thorough)
    stacks = any(row.given.name in ("z", "dz") for row in rows)

    causes: dict[str, tuple[Hypothesis, Convention]] = {}
    latest, run = None, right
    for done, hypothesis in enumerate(hypotheses):
        control.report("testing causes", done, len(hypotheses))
        if hypothesis.cause in causes or (hypothesis.stacking != GATES and not stacks):
            continue
        changes_run = bool(hypothesis.changes or hypothesis.network)
        if changes_run and (hypothesis.network or hypothesis.changes is not latest):  # layouts share a run
            latest = hypothesis.changes
            run = replace(trial, network=hypothesis.network or trial.network).begin(hypothesis.changes)
        if fitting := _reproducing(run if changes_run else right, hypothesis, rows, (parting or 0) + 1, ways):
            causes[hypothesis.cause] = hypothesis, fitting[0]
            if not thorough:
                break
    return list(causes.values()), len({hypothesis.cause for hypothesis in hypotheses})


def _reproducing(
    run: Iteration, hypothesis: Hypothesis, rows: list[Row], early: int, ways: list[Convention]
) -> list[Convention]:
    """The run goes only until it fails to give their numbers, which most do by the `early` step."""
    schedule, worst = run.schedule, max(rows, key=lambda row: np.divide(row.largest, row.allowed) if row.gap else 0)
    for row in rows:
        given = row.given
        # What they handed in as an input or a cache may be as it should be, whatever their code then did with it.
        is_input = given.name in _HANDED_IN or (given.kind == "parameter" and given.stage == START)
        if is_input and row.gap is None:
            continue
        ready = given.ready_at(run)
        segment = schedule.segment_at(ready)
        if given.name in _STEP_BY_STEP and given.step is None and early < schedule.steps:
            run.advance(segment.index_of("h", early))
            theirs = given.values[:, schedule.step_of(given.lane, early)]
            gaps = theirs - access.read(run, given.name, given.lane, early, START)
            if largest_of(gaps[run.tape.cells[given.lane].mask[early]]) > row.slack:
                return []
        run.advance(segment.stop - 1 if given.kind == "frame" else ready)
        allowed = min(row.slack, row.largest / _EXPLAINED if row is worst else np.inf)
        ours = _laid_out(run, hypothesis, given)
        factors = [way.factor if given.scales else 1 for way in ways]
        ways = [
            way for way, k in zip(ways, factors, strict=True) if given.gaps(run, k * ours).max() <= allowed * min(k, 1)
        ]
        if not ways:
            break
    return ways


def _laid_out(run: Iteration, hypothesis: Hypothesis, given: Given) -> Array:
    if given.name in ("z", "dz"):
        return reorder(given.ours(run).T, GATES, hypothesis.stacking).T
    if hypothesis.layout is None or given.kind != "gradient":
        return given.ours(run)
    dW = run.gradients["W", given.lane]
    kept = dW.copy()
    hypothesis.layout(dW, run.network.cells[given.lane])
    ours = given.ours(run)
    dW[...] = kept
    return ours
