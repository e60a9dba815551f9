"""What can be seen from a position. Nothing from its future shows through."""

import ast
import operator
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from lstmdbg.debugger.expressions.expression import Expression, copied
from lstmdbg.debugger.expressions.functions import CONSTANTS, as_array, check_size
from lstmdbg.debugger.expressions.syntax import travel_name
from lstmdbg.debugger.player import Player
from lstmdbg.debugger.records import STANDARD, standard_column, standard_row
from lstmdbg.debugger.timeline import Position, Timeline
from lstmdbg.errors import LstmdbgError
from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.schedule import START, Place, Schedule
from lstmdbg.model.tensors import TENSORS, produced_at, visible_version, why_absent
from lstmdbg.settings import SETTINGS
from lstmdbg.wording import did_you_mean

POSITION_NAMES = ("iteration", "epoch", "t", "layer", "direction", "phase", "op")
SETTING_NAMES = tuple(name for name, setting in SETTINGS.items() if setting.live)
BUILT_IN_NAMES = frozenset([*TENSORS, *POSITION_NAMES, *SETTING_NAMES, *CONSTANTS])


class NotComputed(LstmdbgError):
    pass


class UnknownName(LstmdbgError):
    def __init__(self, name: str, variables: Mapping[str, Any]) -> None:
        super().__init__(f"unknown name {name!r}{did_you_mean(name, [*sorted(BUILT_IN_NAMES), *variables])}")


def check_names(expression: Expression, variables: Mapping[str, Any]) -> None:
    for name in sorted(expression.names - BUILT_IN_NAMES - set(variables)):
        raise UnknownName(name, variables)


def index_below(name: str, value: Any, count: int) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < count:
        raise LstmdbgError(f"{name} goes from 0 to {count - 1}, not {value!r}")
    return operator.index(value)


def find_lane(schedule: Schedule, near: int, layer: Any = None, direction: Any = None) -> int:
    """The cell that is meant; what is not given is as in the lane `near`, if the layer has that direction."""
    lanes = schedule.lanes
    depth = lanes[near][0] if layer is None else index_below("layer", layer, lanes[-1][0] + 1)
    directions = [way for level, way in lanes if level == depth]
    if direction is None:
        direction = lanes[near][1] if lanes[near][1] in directions else directions[0]
    elif not isinstance(direction, str) or direction not in directions:
        raise LstmdbgError(f"layer {depth} runs {' and '.join(directions)}; it has no direction {direction!r}")
    return lanes.index((depth, direction))


class View:
    """Arrays from it are read-only, and valid until the cursor moves or something is edited."""

    def __init__(
        self,
        player: Player,
        timeline: Timeline,
        position: Position,
        variables: Mapping[str, Any],
        borrowed: bool = False,
    ) -> None:
        self.player, self.timeline, self.position, self.variables = player, timeline, position, variables
        self.engine = timeline.engine
        self.schedule = timeline.schedule(position.iteration)
        self.place: Place = self.schedule.place(position.op)
        self._stage = position.op  # whether gradients are clipped and weights updated
        self._whole_sequences = False
        self._borrowed = borrowed  # on a spare tape, which the next look elsewhere overwrites

    @property
    def run(self) -> Iteration:
        """It may have run further than this view may look."""
        return self.player.play(self.timeline, *self.position)

    @cached_property
    def epoch(self) -> int:
        return self.position.iteration // self.engine.batches(self.timeline.base)

    def eval(self, text: str) -> Any:
        return Expression(text)(self)

    def value(self, name: str) -> Any:
        if name in TENSORS:
            return self.sequence(name) if self._whole_sequences and TENSORS[name].kind == "frame" else self.tensor(name)
        if name == "iteration":
            return self.position.iteration
        if name in POSITION_NAMES:
            return self.epoch if name == "epoch" else getattr(self.place, name)
        if name in SETTING_NAMES:
            return getattr(self.timeline.training_at(Position(self.position.iteration, self._stage)), name)
        if name in self.variables:
            return self.variables[name]
        if name in CONSTANTS:
            return CONSTANTS[name]
        raise UnknownName(name, self.variables)

    def has(self, name: str) -> bool:
        """Whether the tensor exists and is computed, in this view's frame."""
        lane, step = self.place.lane, self.place.step
        return (
            not why_absent(self.engine, name, lane) and produced_at(self.schedule, name, lane, step) <= self.position.op
        )

    def tensor(self, name: str) -> Any:
        if not self.has(name):
            raise self._missing(name)
        array = access.read(self.run, name, self.place.lane, self.place.step, self._stage)
        return self._handed_out(array) if array.ndim else array[()]

    def version(self, name: str, produced: int) -> int:
        """The op whose result this view shows under a name: where it was `produced`, or `clip` or `update`."""
        return visible_version(self.schedule, TENSORS[name].kind, produced, self._stage)

    def computed_times(self, name: str) -> range:
        """The values of `t` at which a frame tensor is computed, ascending."""
        lane, op = self.place.lane, TENSORS[name].op
        segment = None if why_absent(self.engine, name, lane) else self.schedule.segment_of(op, lane)
        if segment is None or not (steps := segment.steps_between(op, 0, self.position.op)):
            return range(0)
        first, last = sorted(self.schedule.step_of(lane, step) for step in (steps[0], steps[-1]))
        return range(first, last + 1)

    def sequence(self, name: str, times: range | None = None) -> Array:
        """(batch, time, units) over `computed_times`, or over some of them."""
        times, lane = self.computed_times(name) if times is None else times, self.place.lane
        if not times:
            raise self._missing(name)
        first, last = sorted(self.schedule.step_of(lane, t) for t in (times[0], times[-1]))
        frames = access.read_steps(self.run, name, lane, slice(first, last + 1))
        return self._handed_out(self.run.tape.cells[lane].in_time(frames).swapaxes(0, 1))

    def edited(self, name: str) -> Array | None:
        """Which elements of a frame tensor are edited, (batch, time, units) over all steps; None if none is."""
        tape = self.run.tape.cells[self.place.lane]
        elements = access.edited_elements(tape, name)
        return None if elements is None else tape.in_time(elements).transpose(2, 0, 1)

    def at(self, t: Any = None, layer: Any = None, direction: Any = None, iteration: Any = None) -> "View":
        """The same moment seen from another frame, or the end of an earlier iteration."""
        lane = find_lane(self.schedule, self.place.lane, layer, direction)
        t = self.place.t if t is None else index_below("t", t, self.schedule.steps)
        view = copy(self)
        if (
            iteration is not None
            and index_below("iteration", iteration, self.timeline.length) != self.position.iteration
        ):
            if iteration > self.position.iteration:
                raise NotComputed(f"iteration {iteration} lies ahead; the cursor is in {self.position.iteration}")
            view = self._earlier(int(iteration))
            view._stage = view.position.op if self._stage >= self.schedule.last else START
        layer, direction = self.schedule.lanes[lane]
        step = self.schedule.step_of(lane, t)
        view.place = self.place._replace(layer=layer, direction=direction, t=t, lane=lane, step=step)
        view._whole_sequences = False
        return view

    def travel(self, function: str, expression: Expression, keywords: dict[str, Any]) -> Any:
        view = self.at(**keywords)
        if function == "history":
            return view.history(expression)
        view._whole_sequences = function == "seq"
        if function == "seq" and not isinstance(expression.node, ast.Name):
            return view._frame_by_frame(expression)
        return expression.within_quiet(view)

    def history(self, expression: Expression) -> Array:
        """One number for each iteration so far. A frame tensor stands for its whole sequence."""
        text, lane, count = ast.unparse(expression.node), self.place.lane, self.position.iteration
        for name in expression.names.intersection(TENSORS):
            if reason := why_absent(self.engine, name, lane):
                raise LstmdbgError(reason)
        column = standard_column(text, lane)
        follows_cursor = "at" in map(travel_name, ast.walk(expression.node)) or not expression.names.isdisjoint(
            POSITION_NAMES
        )
        table = STANDARD if column is not None else (text, self.place if follows_cursor else lane)
        values, known = self.player.records.column(table, column or 0, self.timeline, count)
        if column is None and not expression.names <= BUILT_IN_NAMES:  # a variable may have changed
            known[:] = False
        missing = np.flatnonzero(~known).tolist()
        for done, iteration in enumerate(missing):
            self.player.control.report("replaying", done, len(missing))
            earlier = self._earlier(iteration)
            values[iteration] = earlier._summary(expression) if column is None else standard_row(earlier.run)[column]
            if column is None:
                self.player.records.add(table, self.timeline, iteration, [values[iteration]])
        frame_tensors = [name for name in expression.names if name in TENSORS and TENSORS[name].kind == "frame"]
        if all(len(self.computed_times(name)) == self.schedule.steps for name in frame_tensors):
            try:
                return np.append(values, copy(self)._summary(expression))
            except NotComputed:
                pass
        return values

    def _summary(self, expression: Expression) -> float:
        self._whole_sequences, self._stage = True, START
        value = as_array(expression(self))
        if value.size != 1:
            raise LstmdbgError(
                f"history needs one number for each iteration, and {expression.text} has shape {value.shape}; "
                "reduce it, as in history(abs(c).max()), or pick a frame, as in history(at(c, t=0)[0, 0])"
            )
        return float(value.item())

    def _frame_by_frame(self, expression: Expression) -> Array:
        names = [name for name in sorted(expression.names) if name in TENSORS and TENSORS[name].kind == "frame"] or [
            "x"
        ]
        scarcest = min(names, key=lambda name: len(self.computed_times(name)))
        if not (times := self.computed_times(scarcest)):
            raise self._missing(scarcest)
        values: list[Array] = []
        for t in times:
            self.player.control.check()
            values.append(as_array(expression.within_quiet(self.at(t=t))))
            check_size(values[0].size * len(times))
        return np.stack(values, axis=min(1, values[0].ndim))

    def _earlier(self, iteration: int) -> "View":
        player = self.player if self._borrowed else self.player.spare
        view = View(player, self.timeline, self.timeline.last_of(iteration), self.variables, borrowed=True)
        view.place = self.place
        return view

    def _handed_out(self, array: Array) -> Array:
        array = copied(array) if self._borrowed else array.view()
        array.flags.writeable = False
        return array

    def _missing(self, name: str) -> LstmdbgError:
        if reason := why_absent(self.engine, name, self.place.lane):
            return LstmdbgError(reason)
        frame = f" at t={self.place.t}" if TENSORS[name].kind == "frame" else ""
        return NotComputed(f"{name} is not computed yet{frame}: it comes with the op {TENSORS[name].op}")
