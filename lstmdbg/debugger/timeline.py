"""A run and the edits made to it. A timeline fixes every bit of every iteration."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple

from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.engine import Engine
from lstmdbg.model.iteration import Iteration, Override
from lstmdbg.model.schedule import START, Schedule
from lstmdbg.model.tensors import TENSORS, produced_at, revised_at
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


Lineage = Edit | None
"""The latest of some edits. An edit is made once, after certain others, so it stands for them all."""


class _Entry(NamedTuple):
    """An edit, and what holds once it is made."""

    edit: Edit
    training: Training
    adjusted_at: Position
    pins: tuple[Pin, ...]


def slot_of(schedule: Schedule, name: str, lane: int, step: int) -> tuple[str, int, int]:
    """The name, step and op at which a tensor is written: h_prev and c_prev are results of the step before."""
    if name in ("h_prev", "c_prev") and step > 0:
        name, step = name[0], step - 1
    return name, step, produced_at(schedule, name, lane, step)


class Timeline:
    """Its edits are in the order that they were made, which is also that of their iterations.

    A breakpoint's commands may edit every iteration, so no look-up goes through all edits, and a timeline shares its
    log with those that only add to it.
    """

    def __init__(self, engine: Engine, base: Training, edits: Iterable[Edit] = ()) -> None:
        self.engine, self.base, self.length = engine, base, engine.length(base)
        self._log: list[_Entry] = []
        self._count = 0  # how much of the log is this timeline's
        self._last_edited, self._latest_training = -1, base  # past the last edit, nothing needs looking up
        for edit in edits:
            self._append(edit)

    @cached_property
    def edits(self) -> tuple[Edit, ...]:
        return tuple(entry.edit for entry in self._log[: self._count])

    def with_edits(self, edits: Iterable[Edit]) -> "Timeline":
        return Timeline(self.engine, self.base, edits)

    def edited(self, cursor: Position, edit: Edit) -> "Timeline":
        """With one more edit, and without those that lie ahead of the cursor."""
        count = self._count_before(cursor.iteration)
        while count < self._count and self._log[count].edit.position <= cursor:
            count += 1
        # Within an iteration, an edit that was made later may act earlier.
        behind = [entry.edit for entry in self._log[count : self._count] if entry.edit.position <= cursor]
        timeline = self._first(count)
        for each in [*behind, edit]:
            timeline._append(each)
        return timeline

    def edits_in(self, iteration: int) -> list[Edit]:
        return [entry.edit for entry in self._log[self._count_before(iteration) : self._count_before(iteration + 1)]]

    def edits_not_in(self, other: "Timeline") -> list[Edit]:
        theirs = set(other.edits)
        return [edit for edit in self.edits if edit not in theirs]

    def training_at(self, position: Position) -> Training:
        count = self._count_before(position.iteration + 1)
        while count and self._log[count - 1].adjusted_at > position:
            count -= 1
        return self._log[count - 1].training if count else self.base

    def training(self, iteration: int) -> Training:
        return self._latest_training if iteration > self._last_edited else self.training_at(Position(iteration, START))

    def schedule(self, iteration: int) -> Schedule:
        return self.engine.schedule(self.training(iteration))

    def last_of(self, iteration: int) -> Position:
        return Position(iteration, self.schedule(iteration).last)

    @property
    def end(self) -> Position:
        return self.last_of(self.length - 1)

    def lineage(self, iteration: int) -> Lineage:
        """The edits on which the state before an iteration depends."""
        return self._log[count - 1].edit if (count := self._count_before(iteration)) else None

    def pins_at(self, position: Position) -> tuple[Pin, ...]:
        made = (edit for edit in self.edits_in(position.iteration) if edit.position <= position)
        return reduce(_pins_after, made, self._pins_before(position.iteration))

    def overrides(self, iteration: int) -> list[Override]:
        made, overrides = self.edits_in(iteration), []
        for edit in [*self._pins_before(iteration), *made]:
            if isinstance(edit, Assignment):
                overrides.append(_override(edit, edit.name, edit.lane, edit.step, edit.position.op))
            elif isinstance(edit, Pin):
                overrides += self._pinned(edit, iteration, made)
        return overrides

    def _first(self, count: int) -> "Timeline":
        """To append to. It takes over the log, unless another timeline has added to that."""
        timeline = self.with_edits(())
        timeline._log = self._log if count == len(self._log) else self._log[:count]
        return timeline

    def _append(self, edit: Edit) -> None:
        _, training, adjusted_at, pins = self._log[-1] if self._log else (None, self.base, BEGINNING, ())
        if isinstance(edit, Adjustment):
            training, adjusted_at = _adjusted(training, edit), edit.position
        self._log.append(_Entry(edit, training, adjusted_at, _pins_after(pins, edit)))
        self._count, self.length = len(self._log), self.engine.length(training)
        self._last_edited, self._latest_training = edit.position.iteration, training

    def _count_before(self, iteration: int) -> int:
        if iteration > self._last_edited:
            return self._count
        return bisect_left(self._log, iteration, hi=self._count, key=attrgetter("edit.position.iteration"))

    def _pins_before(self, iteration: int) -> tuple[Pin, ...]:
        return self._log[count - 1].pins if (count := self._count_before(iteration)) else ()

    def _pinned(self, pin: Pin, iteration: int, made: Sequence[Edit]) -> Iterator[Override]:
        ends = [edit.position for edit in made if isinstance(edit, Unpin) and pin in edit.pins]
        last = min([*ends, self.last_of(iteration)])
        schedule, kind = self.schedule(iteration), TENSORS[pin.name].kind
        both_directions = schedule.lanes_of(schedule.lanes[pin.lane][0])
        for lane in both_directions if kind == "frame" else [pin.lane]:
            slots = [
                slot_of(schedule, pin.name, lane, step) for step in range(schedule.steps if kind == "frame" else 1)
            ]
            if (revised := revised_at(schedule, kind)) is not None:
                slots.append((pin.name, 0, revised))
            for name, step, op in slots:
                if pin.first <= (iteration, op) <= last:
                    yield _override(pin, name, lane, step, op)


def _pins_after(pins: tuple[Pin, ...], edit: Edit) -> tuple[Pin, ...]:
    if isinstance(edit, Unpin):
        return tuple(pin for pin in pins if pin not in edit.pins)
    return (*pins, edit) if isinstance(edit, Pin) else pins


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
