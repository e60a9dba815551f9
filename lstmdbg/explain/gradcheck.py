"""The backward pass against central differences of the loss, in float64."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lstmdbg.debugger.control import Control
from lstmdbg.debugger.timeline import Assignment, Pin
from lstmdbg.debugger.view import View
from lstmdbg.errors import LstmdbgError
from lstmdbg.explain.trial import Trial
from lstmdbg.model import access
from lstmdbg.model.activations import ACTIVATIONS
from lstmdbg.model.arrays import Array, norm
from lstmdbg.model.dataset import Upstream
from lstmdbg.model.iteration import Iteration, Override
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import TENSORS, names_in

TOLERANCE = 1e-5
_STEPS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10)  # tried in turn, until two agree
_ROUNDING = 32 * np.finfo(float).eps  # of a loss, relative to the numbers that it is made of
_BESIDE = 1e-3  # how far the weights are moved to get off a kink
_SECONDS_FOR_ALL, _SECONDS_FOR_SAMPLE = 0.5, 0.2  # by the estimate in `_seconds`, so the choice is repeatable
_DIRECTIONS, _FEWEST_ELEMENTS = 2, 2


class Probe(NamedTuple):
    verdict: str  # "ok", "wrong" or "unsettled"
    error: float
    element: tuple[int, ...] | None  # None for a random direction
    backward: float
    numeric: float


@dataclass(frozen=True)
class Block:
    name: str
    lane: int | None  # None for the head and the embedding
    size: int
    checked: int  # elements, one by one
    verdict: str  # also "kink" (ok just beside one), "tiny" (lost in rounding) and "not finite"
    worst: Probe
    edit_effect: float  # how far edits of gradients move this block's, relative to its norm

    @property
    def failed(self) -> bool:
        return self.verdict in ("wrong", "not finite")


class WrongDerivative(NamedTuple):
    lane: int
    gate: str
    activation: str
    z: float
    given: float
    numeric: float


@dataclass(frozen=True)
class Check:
    blocks: list[Block]
    derivatives: list[WrongDerivative]
    gradient_edits: list[str]  # they change the gradient on purpose, and are left out
    seeded: bool

    @property
    def ok(self) -> bool:
        return not self.derivatives and not any(block.failed for block in self.blocks)


def gradcheck(view: View, everything: bool = False) -> Check:
    edited = replace(Trial.of(view), dtype=np.float64)
    if seeded := not view.engine.has_backward:
        edited = edited.seeded(Upstream(np.random.default_rng(0).standard_normal(edited.output_shape)))
    forward_edits = [edit for edit in edited.edits if edit.after < edited.schedule.index_of("dy_pred")]
    trial = replace(edited, edits=forward_edits)
    with np.errstate(all="ignore"):
        run = trial.backward()
        if not np.isfinite(run.head.loss):
            raise LstmdbgError(f"the loss is {run.head.loss}, so it has no slope to check; `why loss` finds the cause")
        derivatives, places = list(_wrong_derivatives(run)), _places(run)
        here, beside = _Differences(trial, view.player.control), None
        as_edited = edited.backward().gradients.flat if len(forward_edits) < len(edited.edits) else here.gradient
        cost = 2 * _seconds(trial)
        everything |= cost * sum(where.size for where in places.values()) <= _SECONDS_FOR_ALL
        most = max(_FEWEST_ELEMENTS, int(_SECONDS_FOR_SAMPLE / cost / len(places)))
        blocks = []
        for (name, lane), where in sorted(places.items(), key=lambda item: item[0][1] is None):
            count = where.size if everything or where.size <= 2 * most else most
            verdict, worst = here.block(name, where, count)
            if verdict in ("wrong", "unsettled"):
                beside = beside or _Differences(trial, view.player.control, _BESIDE)
                if (second := beside.block(name, where, count))[0] != "wrong":
                    verdict, worst = "kink" if second[0] == "ok" else "unsettled", second[1]
            gap = norm(as_edited[where] - here.gradient[where])
            effect = float(np.divide(gap, norm(here.gradient[where]))) if gap else 0.0
            blocks.append(Block(name, lane, where.size, count, verdict, worst, effect))
    return Check(blocks, derivatives, _gradient_edits(view) * (as_edited is not here.gradient), seeded)


def _gradient_edits(view: View) -> list[str]:
    timeline, iteration = view.timeline, view.position.iteration
    return [
        edit.text
        for edit in timeline.edits
        if isinstance(edit, Assignment | Pin) and TENSORS[edit.name].op.startswith("d")
        if edit.position.iteration == iteration or edit in timeline.pins_at(view.position._replace(op=START))
    ]


def _seconds(trial: Trial) -> float:
    """Roughly what a forward pass takes."""
    per_step = sum(
        4e-6 + trial.dataset.samples * (cell.W.size * 1e-10 + cell.hidden * 4e-8) for cell in trial.network.cells
    )
    return 5e-5 + trial.engine.layout.size * 1e-9 + trial.dataset.steps * per_step


def _places(run: Iteration) -> dict[tuple[str, int | None], Array]:
    """Where each block's elements lie in the flat vector. It overwrites the run's gradients to find out."""
    run.gradients.flat[:] = np.arange(len(run.gradients.flat))
    return {
        (name, None if name in ("dW_out", "db_out", "dW_embed") else lane): access.read(
            run, name, lane, 0, START
        ).astype(int)
        for lane in range(len(run.network.cells))
        for name in names_in(run.engine, lane)
        if TENSORS[name].kind == "gradient" and name != "dW"
    }


class _Differences:
    """Slopes of the loss at the weights as edited or, with `jitter`, at a random point near them."""

    def __init__(self, trial: Trial, control: Control, jitter: float = 0) -> None:
        self.trial, self.control, self.random = trial, control, np.random.default_rng(0)
        shift = jitter * self.random.standard_normal(trial.engine.layout.size)
        self.base = [_moved(slice(None), shift)] if jitter else []
        run = trial.backward(self.base)
        self.gradient, self.reach = run.gradients.flat.copy(), np.maximum(1, np.abs(run.parameters.flat))
        size = abs(float(run.head.loss)) + np.nansum(np.abs(run.head.y_pred * run.head.dy_pred))
        self.rounding = _ROUNDING * (size + sum(np.abs(term).sum() for term in _on_final_states(run))) + 1e-300

    def block(self, name: str, where: Array, count: int) -> tuple[str, Probe]:
        """`count` elements, and random directions through the whole block if those are not all."""
        places = where.ravel()
        gradient = self.gradient[places]
        if not np.isfinite(gradient).all():
            return "not finite", Probe("wrong", np.nan, None, np.nan, np.nan)
        largest, probes = np.argmax(np.abs(gradient)), []
        others = self.random.choice(len(places) - 1, count - 1, replace=False)
        for done, k in enumerate([largest, *(others + (others >= largest))]):
            self.control.report(f"checking {name}", done, count)
            element = tuple(int(n) for n in np.unravel_index(k, where.shape))
            probes.append(self._probe(places[k : k + 1], np.ones(1), element))
        for _ in range(_DIRECTIONS * (count < len(places))):
            probes.append(self._probe(places, self.random.choice([-1.0, 1.0], len(places)), None))
        worst = max(probes, key=lambda probe: (probe.verdict == "wrong", probe.verdict != "ok", probe.error))
        tiny = 0 < norm(gradient * self.reach[places]) < 10 * self.rounding / _STEPS[0]
        return "tiny" if tiny and worst.verdict == "ok" else worst.verdict, worst

    def _probe(self, places: Array, signs: Array, element: tuple[int, ...] | None) -> Probe:
        direction = signs * self.reach[places]  # a step must not be lost when it is added to a large weight
        backward, size = float(self.gradient[places] @ direction), norm(self.gradient[places] * direction)
        earlier, unit = np.nan, direction[0] if element is not None else 1
        for step in _STEPS:
            self.control.check()
            numeric = (self._loss(places, step * direction) - self._loss(places, -step * direction)) / (2 * step)
            noise, gap = self.rounding / step, abs(numeric - backward)
            error = gap / max(size, abs(numeric), noise / TOLERANCE)
            if error <= TOLERANCE or abs(numeric - earlier) <= min(gap, abs(numeric)) / 100 + noise * (
                gap > 10 * noise
            ):
                verdict = "ok" if error <= TOLERANCE else "wrong"
                return Probe(verdict, error, element, backward / unit, numeric / unit)
            earlier = numeric
        return Probe("unsettled", error, element, backward / unit, numeric / unit)

    def _loss(self, places: Array, shift: Array) -> float:
        run = self.trial.begin([*self.base, _moved(places, shift)])
        run.advance(run.schedule.index_of("loss"))
        return float(run.head.loss) + sum(float(term.sum()) for term in _on_final_states(run))


def _moved(places: Array | slice, shift: Array) -> Override:
    def move(run: Iteration) -> None:
        run.parameters.flat[places] += shift

    return Override(START, move)


def _on_final_states(run: Iteration) -> Iterator[Array]:
    """A gradient from outside on a final state stands for a term of the loss."""
    if (upstream := run.dataset.upstream) is not None:
        for lane, tape in enumerate(run.tape.cells):
            for given, state in ((upstream.dh_n, tape.h), (upstream.dc_n, tape.c)):
                if given is not None:
                    yield given[lane].T * state[-1]


def _wrong_derivatives(run: Iteration) -> Iterator[WrongDerivative]:
    """Each custom activation on its own, at arguments that it met in this run."""
    for lane, tape in enumerate(run.tape.cells):
        arguments = {"f": tape.z_f, "i": tape.z_i, "g": tape.z_g, "o": tape.z_peep, "c": tape.c}
        for gate, activation in tape.cell.activations.items():
            if ACTIVATIONS.get(activation.name) is activation:
                continue
            z = arguments[gate][:: max(1, tape.steps // 32)].copy()
            y, given, step = activation(z), np.empty_like(z), 1e-6 * np.maximum(1, np.abs(z))
            activation.slope(z, y, given)
            left, right = (y - activation(z - step)) / step, (activation(z + step) - y) / step
            numeric, slack = (left + right) / 2, 10 * np.abs(left - right) + _ROUNDING * (1 + np.abs(y)) / step
            excess = np.nan_to_num(np.abs(given - numeric) - slack - TOLERANCE * np.abs(numeric))
            if excess.flat[k := excess.argmax()] > 0:
                yield WrongDerivative(
                    lane, gate, activation.name, *(float(each.flat[k]) for each in (z, given, numeric))
                )
