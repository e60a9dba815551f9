"""The order of an iteration's ops: from an op's index to its place in the model, and back."""

from bisect import bisect_right
from typing import NamedTuple

from lstmdbg.model.backward import backward_ops
from lstmdbg.model.forward import forward_ops
from lstmdbg.model.network import Network

START = -1
"""The index before an iteration's first op."""


OWN_WORDS = frozenset({"start", "forward", "reverse", "backward", "update"})
"""The values of `op`, `phase` and `direction` that are not also a tensor's or a setting's name."""


class Place(NamedTuple):
    """An op that belongs to no frame, such as `loss`, lies in the frame that ran last."""

    phase: str
    op: str
    layer: int
    direction: str
    t: int
    lane: int  # the cell's index in `Network.cells`
    step: int  # `t` in the cell's own order


class Segment(NamedTuple):
    """Ops that repeat for each of `steps`, which are in the order that they run."""

    start: int
    phase: str
    lane: int
    ops: tuple[str, ...]
    steps: range
    per_frame: bool

    @property
    def stop(self) -> int:
        return self.start + len(self.ops) * len(self.steps)

    def index_of(self, op: str, step: int) -> int:
        frame = self.steps.index(step) if self.per_frame else 0
        return self.start + frame * len(self.ops) + self.ops.index(op)

    def frames_between(self, first: int, last: int) -> range:
        """Where each frame starts that has an op with an index from `first` to `last`."""
        size = len(self.ops)
        return range(max(self.start, first - (first - self.start) % size), min(last + 1, self.stop), size)

    def steps_between(self, op: str, first: int, last: int) -> range:
        """The steps whose `op` has an index from `first` to `last`."""
        origin, stride = self.start + self.ops.index(op), len(self.ops)
        return self.steps[max(0, -((origin - first) // stride)) : max(0, (last - origin) // stride + 1)]


class Schedule:
    def __init__(self, network: Network, steps: int, backward: bool, update_ops: tuple[str, ...]) -> None:
        self.steps = steps
        self.lanes = [(depth, cell.direction) for depth, layer in enumerate(network.layers) for cell in layer.cells]
        self.is_stacked = len(network.layers) > 1
        self.is_two_way = len(self.lanes) > len(network.layers)
        self.segments: list[Segment] = []
        self._by_op: dict[tuple[str, int], Segment] = {}
        self.last = START
        cells = list(enumerate(network.cells))
        for lane, cell in cells:
            self._add("forward", lane, forward_ops(cell), range(steps))
        self._add_once("forward", ("y_pred", "loss") if backward else ("y_pred",))
        if backward:
            self._add_once("backward", ("dy_pred",))
            for lane, cell in reversed(cells):
                self._add("backward", lane, backward_ops(cell), range(steps)[::-1])
                self._add_once("backward", ("dW",), own_lane=True)
        if update_ops:
            self._add_once("update", update_ops)
        self._starts = [segment.start for segment in self.segments]

    def _add(self, phase: str, lane: int, ops: tuple[str, ...], steps: range, per_frame: bool = True) -> None:
        segment = Segment(self.last + 1, phase, lane, ops, steps, per_frame)
        self.segments.append(segment)
        self._by_op |= {(op, lane): segment for op in ops}
        self.last = segment.stop - 1

    def _add_once(self, phase: str, ops: tuple[str, ...], own_lane: bool = False) -> None:
        before = self.segments[-1]
        self._add(phase, before.lane, ops, before.steps[-1:], per_frame=False)
        if not own_lane:
            self._by_op |= {(op, lane): self.segments[-1] for op in ops for lane in range(len(self.lanes))}

    def segment_at(self, index: int) -> Segment:
        return self.segments[bisect_right(self._starts, max(index, 0)) - 1]

    def segment_of(self, op: str, lane: int) -> Segment | None:
        return self._by_op.get((op, lane))

    def index_of(self, op: str, lane: int = 0, step: int = 0) -> int:
        return self._by_op[op, lane].index_of(op, step)

    def lanes_of(self, layer: int) -> list[int]:
        return [lane for lane, (depth, _) in enumerate(self.lanes) if depth == layer]

    def step_of(self, lane: int, t: int) -> int:
        """Also the `t` of a step."""
        return self.steps - 1 - t if self.lanes[lane][1] == "reverse" else t

    def place(self, index: int) -> Place:
        segment = self.segment_at(index)
        frame, op = divmod(max(index, 0) - segment.start, len(segment.ops))
        lane, step = segment.lane, segment.steps[frame]
        name = "start" if index == START else segment.ops[op]
        return Place(segment.phase, name, *self.lanes[lane], self.step_of(lane, step), lane, step)
