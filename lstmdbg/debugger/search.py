"""Going through a run, forward or back, for the positions at which conditions hold.

An iteration runs to the end of the stretch in question before any condition is tested on its tape. The hits are those
of testing after every op, since a test never sees a later op's result.
"""

from collections.abc import Iterator, Mapping, Sequence
from heapq import merge
from itertools import groupby
from typing import Any

from lstmdbg.debugger.conditions import Condition, Hit
from lstmdbg.debugger.player import Player
from lstmdbg.debugger.timeline import Position, Timeline
from lstmdbg.debugger.view import View

Found = tuple[Position, list[tuple[int, Hit]]]
"""A position, and the conditions that hold there by their place in the list."""


class Search:
    """Its generators are for use within `quiet`."""

    def __init__(
        self, player: Player, timeline: Timeline, variables: Mapping[str, Any], conditions: Sequence[Condition]
    ) -> None:
        self._player, self._timeline, self._variables, self._conditions = player, timeline, variables, conditions
        self.reached: Position | None = None  # all up to here has been searched

    def forward(self, after: Position, last: Position) -> Iterator[Found]:
        for iteration in range(after.iteration, last.iteration + 1):
            self._player.control.report("running", iteration, last.iteration + 1)
            end = last if iteration == last.iteration else self._timeline.last_of(iteration)
            yield from self._within(iteration, after.op + 1 if iteration == after.iteration else 0, end.op)
            self.reached = end

    def backward(self, before: Position, first: Position) -> Iterator[Found]:
        """Replays from one keyframe after the other, ever earlier, so that each iteration runs once."""
        stop = before.iteration + 1
        while stop > first.iteration:
            start = max(first.iteration, self._player.keyframes.before(self._timeline, stop - 1)[0])
            if stop > before.iteration:  # the cursor's iteration is on the tape already
                start = before.iteration
            found: list[Found] = []
            for iteration in range(start, stop):
                done = before.iteration - stop + 1 + iteration - start
                self._player.control.report("searching back", done, before.iteration - first.iteration + 1)
                last = before.op - 1 if iteration == before.iteration else self._timeline.schedule(iteration).last
                found += self._within(iteration, max(first.op, 0) if iteration == first.iteration else 0, last)
            yield from reversed(found)
            stop = start
            self.reached = max(first, min(before, Position(start, 0)))

    def _within(self, iteration: int, first: int, last: int) -> Iterator[Found]:
        if first > last:
            return
        run = self._player.play(self._timeline, iteration, last)
        streams = []
        for number, condition in enumerate(self._conditions):
            hits = condition.hits(run, first, last, self._look)
            if (hit := next(hits, None)) is not None:
                streams.append(_numbered(number, hit, hits))
        if streams:
            for op, together in groupby(merge(*streams), key=lambda item: item[0]):
                yield Position(iteration, op), [(number, hit) for _, number, hit in together]

    def _look(self, position: Position) -> View:
        return View(self._player, self._timeline, position, self._variables)


def _numbered(number: int, first: Hit, rest: Iterator[Hit]) -> Iterator[tuple[int, int, Hit]]:
    yield first.op, number, first
    for hit in rest:
        yield hit.op, number, hit
