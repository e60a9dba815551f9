"""A run and the edits made to it. A timeline fixes every bit of every iteration."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.engine import Engine
from lstmdbg.model.iteration import Iteration, Override
from lstmdbg.model.schedule import START, Schedule
from lstmdbg.model.tensors import TENSORS, produced_at
from lstmdbg.model.training import Training


class Position(NamedTuple):
    iteration: int
    op: int  # its index in the iteration's schedule


BEGINNING = Position(0, START)


@dataclass(frozen=True, eq=False)
class Edit:
    position: Position  # nothing before it is affected
    text: str


@dataclass(frozen=True, eq=False)
class Patch(Edit):
    name: str
    lane: int
    where: Array
    values: Array


@dataclass(frozen=True, eq=False)
class Assignment(Patch):
    step: int


@dataclass(frozen=True, eq=False)
class Pin(Patch):
    """Its arrays are for a full batch."""

    first: Position


@dataclass(frozen=True, eq=False)
class Unpin(Edit):
    pins: tuple[Pin, ...]


@dataclass(frozen=True, eq=False)
class Adjustment(Edit):
    setting: str
    value: Any


Lineage = tuple[Edit, ...]


def slot_of(schedule: Schedule, name: str, lane: int, step: int) -> tuple[str, int, int]:
    """The name, step and op at which a tensor is written: h_prev and c_prev are results of the step before."""
    if name in ("h_prev", "c_prev") and step > 0:
        name, step = name[0], step - 1
    return name, step, produced_at(schedule, name, lane, step)


class Timeline:
    def __init__(self, engine: Engine, base: Training, edits: Lineage = (), like: "Timeline | None" = None) -> None:
        """`like` lends what it has worked out, if these edits only add to its own."""
        self.engine, self.base, self.edits = engine, base, edits
        self._trainings = [(BEGINNING, base)]
        self._patches: list[Patch] = []
        self._last_edited = -1
        if like and edits[: len(like.edits)] == like.edits:
            self._trainings, self._patches, self._last_edited = [*like._trainings], [*like._patches], like._last_edited
            edits = edits[len(like.edits) :]
        for edit in edits:
            self._last_edited = max(self._last_edited, edit.position.iteration)
            if isinstance(edit, Adjustment):
                self._trainings.append((edit.position, _adjusted(self._trainings[-1][1], edit)))
            elif isinstance(edit, Patch):
                self._patches.append(edit)
        self.length = engine.length(self._trainings[-1][1])

    def with_edits(self, edits: Lineage) -> "Timeline":
        return Timeline(self.engine, self.base, edits, self)

    def training_at(self, position: Position) -> Training:
        for start, training in reversed(self._trainings):
            if start <= position:
                return training
        return self.base

    def training(self, iteration: int) -> Training:
        return self.training_at(Position(iteration, START)) if self.edits else self.base

    def schedule(self, iteration: int) -> Schedule:
        return self.engine.schedule(self.training(iteration))

    def last_of(self, iteration: int) -> Position:
        return Position(iteration, self.schedule(iteration).last)

    @property
    def end(self) -> Position:
        return self.last_of(self.length - 1)

    def lineage(self, iteration: int) -> Lineage:
        """The edits on which the state before an iteration depends."""
        if iteration > self._last_edited:
            return self.edits
        return tuple([edit for edit in self.edits if edit.position.iteration < iteration])

    def pins_at(self, position: Position) -> list[Pin]:
        made = [edit for edit in self.edits if edit.position <= position]
        lifted = [pin for edit in made if isinstance(edit, Unpin) for pin in edit.pins]
        return [edit for edit in made if isinstance(edit, Pin) and edit not in lifted]

    def overrides(self, iteration: int) -> list[Override]:
        overrides = []
        for edit in self._patches:
            if isinstance(edit, Assignment) and edit.position.iteration == iteration:
                overrides.append(_override(edit, edit.name, edit.lane, edit.step, edit.position.op))
            elif isinstance(edit, Pin):
                overrides += self._pinned(edit, iteration)
        return overrides

    def _pinned(self, pin: Pin, iteration: int) -> Iterator[Override]:
        ends = [edit.position for edit in self.edits if isinstance(edit, Unpin) and pin in edit.pins]
        last = min([*ends, self.last_of(iteration)])
        if not pin.first.iteration <= iteration <= last.iteration:
            return
        schedule, kind = self.schedule(iteration), TENSORS[pin.name].kind
        layer = schedule.lanes[pin.lane][0]
        both_directions = [lane for lane, (depth, _) in enumerate(schedule.lanes) if depth == layer]
        for lane in both_directions if kind == "frame" else [pin.lane]:
            slots = [
                slot_of(schedule, pin.name, lane, step) for step in range(schedule.steps if kind == "frame" else 1)
            ]
            if kind == "parameter" and self.engine.trains:
                slots.append((pin.name, 0, schedule.last))
            if kind == "gradient" and schedule.segment_of("clip", 0):
                slots.append((pin.name, 0, schedule.index_of("clip")))
            for name, step, op in slots:
                if pin.first <= (iteration, op) <= last:
                    yield _override(pin, name, lane, step, op)


def _adjusted(training: Training, edit: Adjustment) -> Training:
    """A new `epochs` or `iterations` is the run's only limit."""
    limits: dict[str, Any] = {"epochs": None, "iterations": None}
    return replace(training, **{**(limits if edit.setting in limits else {}), edit.setting: edit.value})


def _override(patch: Patch, name: str, lane: int, step: int, op: int) -> Override:
    return Override(op, partial(_apply, patch, name, lane, step, op))


def _apply(patch: Patch, name: str, lane: int, step: int, op: int, run: Iteration) -> None:
    where, values = patch.where, patch.values
    if where.ndim and TENSORS[name].kind in ("frame", "once"):  # the last batch may be short
        where, values = where[: run.batch], values[: run.batch]
    access.write(run, name, lane, step, op, where, values)
