"""When a condition is tested, and the search for the ops at which it holds."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from lstmdbg.debugger import nan_watch
from lstmdbg.debugger.expressions import syntax
from lstmdbg.debugger.expressions.expression import Expression, truth
from lstmdbg.debugger.expressions.lift import CannotLift, Frames, lift
from lstmdbg.debugger.timeline import Position
from lstmdbg.debugger.view import POSITION_NAMES, SETTING_NAMES, NotComputed, View, check_names
from lstmdbg.errors import LstmdbgError
from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.engine import Engine
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.schedule import OWN_WORDS, Schedule, Segment
from lstmdbg.model.tensors import TENSORS, producing_lane, why_absent
from lstmdbg.wording import did_you_mean

Look = Callable[[Position], View]

_FEWEST_FRAMES_TO_LIFT = 3
_LAST_OP = "the iteration's end"


class Hit(NamedTuple):
    op: int
    error: str = ""  # the condition raised


class Condition(Protocol):
    text: str

    def hits(self, run: Iteration, first: int, last: int, look: Look) -> Iterator[Hit]:
        """In order, from op `first` to op `last`. For use within `quiet`."""


def parse_condition(text: str, engine: Engine, variables: Mapping[str, Any]) -> Condition:
    if text.strip().lower() in ("nan", "inf"):
        return NanWatch()
    expression = Expression(text.removeprefix("if "))  # as in gdb
    check_names(expression, variables)
    _check_words(expression.node)
    tensors = expression.names.intersection(TENSORS)
    return OnTensors(expression, engine) if tensors else OnPosition(expression)


def _check_words(node: ast.expr) -> None:
    """`phase == "backwards"` would never hold."""
    known = sorted({*OWN_WORDS, "clip", *(tensor.op for tensor in TENSORS.values())})
    for each in ast.walk(node):
        match each:
            case ast.Compare(
                ast.Name("op" | "phase" | "direction" as name), [ast.Eq() | ast.NotEq()], [ast.Constant(word)]
            ):
                if word not in known:
                    raise LstmdbgError(f"{name} is never {word!r}{did_you_mean(str(word), known)}")


class NanWatch:
    text = "nan"

    def hits(self, run: Iteration, first: int, last: int, look: Look) -> Iterator[Hit]:
        return map(Hit, nan_watch.births(run, first, last))


class OnExpression:
    def __init__(self, expression: Expression) -> None:
        self.expression, self.text = expression, expression.text

    def test(self, view: View) -> Hit | None:
        view.player.control.check()
        try:
            return Hit(view.position.op) if truth(self.expression.within_quiet(view)) else None
        except NotComputed:  # at(c, t=9) before step 9
            return None
        except LstmdbgError as error:
            return Hit(view.position.op, str(error))


class OnPosition(OnExpression):
    """It stops where it turns true."""

    def __init__(self, expression: Expression) -> None:
        super().__init__(expression)
        self._on_iteration = _part_without(expression.node, {*POSITION_NAMES, *SETTING_NAMES} - {"iteration", "epoch"})
        self._on_any_frame = _part_without(expression.node, {"t"})

    def hits(self, run: Iteration, first: int, last: int, look: Look) -> Iterator[Hit]:
        number = run.number

        def may_hold(part: OnExpression | None, op: int) -> bool:
            return part is None or part.test(look(Position(number, op))) is not None

        if not may_hold(self._on_iteration, 0):
            return
        for op in self._changes(run.schedule, first, last, partial(may_hold, self._on_any_frame)):
            if hit := self.test(view := look(Position(number, op))):
                before = Position(number, op - 1) if op else view.timeline.last_of(number - 1)
                if before.iteration < 0 or not self.test(look(before)):
                    yield hit

    def _changes(self, schedule: Schedule, first: int, last: int, may_hold: Callable[[int], bool]) -> Iterator[int]:
        """The ops at which something that it names may change. A segment's first frame speaks for the others."""
        names = self.expression.names
        for segment in schedule.segments:
            if frames := segment.frames_between(first, last):
                offsets = range(len(segment.ops) if "op" in names or not segment.per_frame else 1)
                wanted = [offset for offset in offsets if may_hold(segment.start + offset)]
                for frame in frames if names & {"op", "t"} else [segment.start]:
                    yield from (frame + offset for offset in wanted if first <= frame + offset <= last)


def _part_without(node: ast.expr, names: set[str]) -> OnExpression | None:
    """Of `t == 3 and op == "c"`, the tests that do not use `names`: where they fail, the whole need not be tried."""
    parts = []
    for part in node.values if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) else [node]:
        if names.isdisjoint(syntax.names_in(part)) and not any(map(syntax.travel_name, ast.walk(part))):
            parts.append(part)
        elif _may_raise(part):  # that must stop the run
            break
    return OnExpression(Expression(ast.BoolOp(ast.And(), parts))) if parts else None


def _may_raise(node: ast.expr) -> bool:
    match node:
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant()]):
            return name not in POSITION_NAMES
        case ast.Compare(ast.Name("t"), [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [ast.Constant(int())]):
            return False
    return True


class OnTensors(OnExpression):
    """It is tested right after the last tensor that it names is produced."""

    def __init__(self, expression: Expression, engine: Engine) -> None:
        super().__init__(expression)
        names = sorted(expression.names.intersection(TENSORS))
        reasons = [[why_absent(engine, name, lane) for name in names] for lane in range(len(engine.network.cells))]
        self._lanes = [lane for lane, missing in enumerate(reasons) if not any(missing)]
        if not self._lanes:
            raise LstmdbgError(max(reasons[0]))
        self._anchors = set(_anchors(expression.node))
        self._tolerance = 4 * float(np.finfo(engine.dtype).eps) ** 0.5  # half the digits may go in a subtraction
        self._sites = cache(self._find_sites)
        self._screen: Callable[[Frames], Array] | None = None
        with suppress(CannotLift):
            self._screen = lift(expression.node)

    def hits(self, run: Iteration, first: int, last: int, look: Look) -> Iterator[Hit]:
        for segment, op in self._sites(run.schedule):
            steps: Sequence[int] = (reach := segment.steps_between(op, first, last))
            if len(reach) >= _FEWEST_FRAMES_TO_LIFT:
                steps = self._candidates(run, segment, op, reach, look)
            for step in steps:
                if hit := self.test(look(Position(run.number, segment.index_of(op, step)))):
                    yield hit

    def _candidates(self, run: Iteration, segment: Segment, op: str, steps: range, look: Look) -> Sequence[int]:
        if self._screen is None:
            return steps
        lane, span = segment.lane, slice(min(steps[0], steps[-1]), max(steps[0], steps[-1]) + 1)

        def read(name: str) -> Array:
            if name == "t":
                return run.tape.cells[lane].in_time(np.arange(run.schedule.steps))[span]
            return access.read_steps(run, name, lane, span)

        frames = Frames(read, lambda: look(Position(run.number, segment.index_of(op, steps[0]))), self._tolerance)
        try:
            marked = self._screen(frames).nonzero()[0]
        except (CannotLift, LstmdbgError, ArithmeticError, LookupError, TypeError, ValueError):
            return steps
        return [span.start + step for step in marked.tolist()[:: steps.step]]

    def _find_sites(self, schedule: Schedule) -> list[tuple[Segment, str]]:
        sites = {}
        for lane in self._lanes:
            ends = [_site(schedule, name, lane) for name in self._anchors if name == _LAST_OP or TENSORS[name].op]
            if not ends:  # it names only what is there from the start
                ends = [_site(schedule, "loss" if self._anchors == {"y_true"} else _LAST_OP, lane)]
            segment, op = max(ends, key=lambda end: (end[0].start, end[0].ops.index(end[1])))
            sites[segment.start] = segment, op
        return [sites[start] for start in sorted(sites)]


def _site(schedule: Schedule, name: str, lane: int) -> tuple[Segment, str]:
    if name == _LAST_OP:
        return schedule.segments[-1], schedule.segments[-1].ops[-1]
    segment = schedule.segment_of(TENSORS[name].op, producing_lane(schedule, name, lane))
    assert segment is not None
    return segment, TENSORS[name].op


def _anchors(node: ast.AST, in_history: bool = False) -> Iterator[str]:
    """The tensors that a test waits for. In `history` a frame tensor stands for a whole sequence."""
    if isinstance(node, ast.Name) and node.id in TENSORS:
        yield _LAST_OP if in_history and TENSORS[node.id].kind == "frame" else node.id
    for child in ast.iter_child_nodes(node):
        yield from _anchors(child, in_history or syntax.travel_name(node) == "history")
