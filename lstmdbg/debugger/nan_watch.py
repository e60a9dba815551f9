"""Where a NaN or an infinity is born: in the data, or at an op whose inputs were finite."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from lstmdbg.debugger.view import View
from lstmdbg.model import access
from lstmdbg.model.arrays import Array, widened
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.ops import describe_ops
from lstmdbg.model.schedule import START, Segment
from lstmdbg.model.tensors import TENSORS, names_in, produced_at

Element = tuple[int, ...]


@dataclass(frozen=True)
class Birth:
    tensor: str
    element: Element
    value: float
    count: int  # of non-finite elements in the tensor
    origin: str  # where it came from, if not from an op
    formula: str
    operands: dict[str, Any]


def births(run: Iteration, first: int, last: int) -> list[int]:
    """The indices from `first` to `last` of the ops at which one is born. The iteration must have run that far."""
    if last - first > 20 and _is_surely_finite(run):
        return []
    found = {index for index, *_ in _arrivals(run, last) if index >= first}
    for segment in run.schedule.segments:
        if segment.start <= last and first < segment.stop:
            found.update((_in_frames if segment.per_frame else _in_single_ops)(run, segment, first, last))
    return sorted(found)


def describe_birth(view: View) -> Birth:
    """For a view at one of the positions that `births` gave."""
    run, place = view.run, view.place
    for index, name, lane, array in _arrivals(run, view.position.op):
        if index == view.position.op:
            return _birth(name, array, origin=_origin(run, name, lane, place.t, _first_bad(array)))
    name, lane = next(pair for pair in _results(run, place.op, place.lane) if _is_bad(run, *pair, view.position.op))
    array = np.asarray(access.read(run, name, lane, place.step, view.position.op))
    if place.op == "x" and place.layer == 0:
        return _birth(name, array, origin=_origin(run, name, lane, place.t, _first_bad(array)))
    if TENSORS[name].kind == "frame":
        array = np.where(run.tape.cells[lane].mask[place.step, :, None] | (place.phase != "forward"), array, 0)
    element, op = _first_bad(array), describe_ops(run.network, lane, run.training)[place.op]
    operands: dict[str, Any] = {}
    for source in (source for source in op.inputs if view.has(source)):
        value = np.asarray(view.tensor(source))
        if op.elementwise and value.shape == array.shape:
            operands[f"{source}{list(element)}"] = value[element]
        else:
            operands[f"abs({source}).max()"] = np.abs(value).max()
    if place.op == "update":
        operands |= {"lr": run.training.lr, f"eps in {run.engine.dtype}": run.engine.dtype.type(run.training.eps)}
    edits = [edit.text for edit in view.timeline.edits if edit.position == view.position]
    origin = f"the edit `{edits[-1]}`" if edits else ""
    if lane != place.lane:
        name = "at({}, layer={}, direction={!r})".format(name, *run.schedule.lanes[lane])
    return _birth(name, array, origin, op.formula, operands)


def _birth(name: str, array: Array, origin: str, formula: str = "", operands: dict[str, Any] | None = None) -> Birth:
    element = _first_bad(array)
    count = int(np.count_nonzero(~np.isfinite(array)))
    return Birth(name, element, float(array[element]), count, origin, formula, operands or {})


def _first_bad(array: Array) -> Element:
    return tuple(int(n) for n in np.unravel_index(np.argmin(np.isfinite(array)), array.shape))


def _finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def _is_surely_finite(run: Iteration) -> bool:
    """Whatever is not finite flows into one of a few tensors, unless an edit overwrites it on the way."""
    if run.has_overrides or run.done < run.schedule.last:
        return False
    sinks = [run.head.y_pred]
    for tape in run.tape.cells:
        sinks += tape.z, tape.c[-1], tape.h[-1], tape.dh_prev[0], tape.dc_prev[0]
        if tape.cell.peepholes is not None:
            sinks.append(tape.z_peep)
    if run.engine.has_backward:
        sinks += run.head.loss, run.head.dy_pred
    sinks.append((run.updated if run.engine.trains else run.parameters).flat)
    total = run.grad_norm
    for sink in sinks:
        flat = widened(sink).ravel("K")
        total += float(flat.dot(flat))  # squares that overflow only cost a closer look
    return total < np.inf


def _arrivals(run: Iteration, last: int) -> Iterator[tuple[int, str, int, Array]]:
    """Non-finite values from outside, other than x: the op that first reads each, its name, lane and array."""
    schedule, upstream = run.schedule, run.dataset.upstream
    given = []
    if not _finite(run.parameters.flat) and (run.number == 0 or _finite(run.state.parameters)):
        given += [(0, name, lane) for name, lane in _blocks(run, "parameter")]
    for lane in range(len(schedule.lanes)):
        if not run.state.carried:
            given += [(schedule.index_of("x", lane), name, lane) for name in ("h_prev", "c_prev")]
        if upstream is not None:
            given += [
                (schedule.index_of("dh", lane, schedule.steps - 1), name, lane) for name in ("dh_next", "dc_next")
            ]
    if run.engine.has_backward:
        given.append(
            (schedule.index_of("loss"), "y_true", 0)
            if run.engine.trains
            else (schedule.index_of("dy_pred"), "dy_pred", 0)
        )
    for index, name, lane in given:
        if index <= last:
            array = access.read(run, name, lane, schedule.place(index).step, START)
            if name == "y_true" and run.head.mask is not None:
                array = np.where(run.head.mask.T, array.T, 0).T
            if not _finite(array):
                yield index, name, lane, array


def _origin(run: Iteration, name: str, lane: int, t: int, element: Element) -> str:
    if TENSORS[name].kind == "parameter":
        source = "an edit of the weights" if _finite(run.state.parameters) else "the weights as loaded"
        return "{}, layer {} {}".format(source, *run.schedule.lanes[lane])
    if name not in ("x", "y_true"):
        return "the initial state" if name.endswith("_prev") else "the gradient from outside"
    sample, dataset = int(np.arange(run.dataset.samples)[run.rows][element[0]]), run.dataset
    where: Element
    if name == "x":
        where, raw = (t, element[1]), None if dataset.has_tokens else dataset.x[sample, t, element[1]]
    else:
        assert dataset.y is not None
        where = (*element[1:], 0)[:2] if run.head.all_steps else (dataset.steps - 1, (*element, 0)[1])
        raw = dataset.y[sample, *element[1:]]
    located = dataset.locate("data" if name == "x" else "targets", sample, *where)
    if raw is not None and not np.isfinite(raw):
        return located
    with np.errstate(over="ignore"):
        overflows = raw is not None and not np.isfinite(run.engine.dtype.type(raw))
    return f"{located}: {raw:g} does not fit in {run.engine.dtype}" if overflows else "an edit"


def _in_frames(run: Iteration, segment: Segment, first: int, last: int) -> Iterator[int]:
    lane, tape = segment.lane, run.tape.cells[segment.lane]
    ops = describe_ops(run.network, lane, run.training)
    touched = [*segment.steps_between(segment.ops[0], first - len(segment.ops) + 1, last)]
    steps = slice(min(touched), max(touched) + 1)

    @cache
    def bad(name: str) -> Any:
        if TENSORS[name].kind != "frame":
            return not _finite(run.parameters.flat)
        samples: Any = ~np.isfinite(access.read_steps(run, name, lane, steps)).all(axis=2)
        return (samples & tape.mask[steps] if segment.phase == "forward" else samples).any(axis=1)

    for op in segment.ops:
        wanted = segment.steps_between(op, first, last)
        if wanted and (born := bad(op)).any() and not _comes_from_beyond(run, op, lane):
            for source in ops[op].inputs:
                born = born & np.logical_not(bad(source))
            yield from (segment.index_of(op, step) for step in wanted if born[step - steps.start])


def _comes_from_beyond(run: Iteration, op: str, lane: int) -> bool:
    """Whether what x or dh takes from the layer below or above is already non-finite."""
    depth, layers = run.schedule.lanes[lane][0], run.tape.layers
    if op == "x":
        sources = [tape.h for tape in layers[depth - 1]] if depth else [run.parameters.get("W_embed")]
    elif op == "dh":
        sources = (
            [tape.dx for tape in layers[depth + 1]] if depth + 1 < len(layers) else [run.head.dy_pred, run.head.logits]
        )
        sources += [tape.h for tape in layers[depth] if run.network.layers[depth].merge == "mul"]
    else:
        return False
    return not all(source is None or _finite(source) for source in sources)


def _in_single_ops(run: Iteration, segment: Segment, first: int, last: int) -> Iterator[int]:
    for index in range(max(first, segment.start), min(last + 1, segment.stop)):
        op = segment.ops[index - segment.start]
        if any(_is_bad(run, name, lane, index) for name, lane in _results(run, op, segment.lane)) and all(
            map(_finite, _inputs_of_single_op(run, op, segment.lane))
        ):
            yield index


def _inputs_of_single_op(run: Iteration, op: str, lane: int) -> list[Array]:
    top, head, tape = [tape.h for tape in run.tape.layers[-1]], run.head, run.tape.cells[lane]
    if op == "y_pred":
        return [*top, run.parameters.flat]
    if op in ("loss", "dy_pred"):
        return [head.y_pred, head.loss if op == "dy_pred" else head.dy_pred if not run.engine.trains else head.logits]
    if op == "dW":
        return [tape.dz, tape.hx, *top, head.dy_pred, head.logits, *(each.dz for each in run.tape.cells[lane:])]
    return [
        run.gradients.flat,
        run.parameters.flat,
        *([run.clipped.flat] if op == "update" and run.training.clips else []),
    ]


def _results(run: Iteration, op: str, lane: int) -> list[tuple[str, int]]:
    if op == "update":
        return _blocks(run, "parameter")
    if op == "clip":
        return _blocks(run, "gradient")
    if op == "dW":
        now = run.schedule.index_of("dW", lane)
        return [(name, at) for name, at in _blocks(run, "gradient") if produced_at(run.schedule, name, at, 0) == now]
    return [(op, lane)]


def _blocks(run: Iteration, kind: str) -> list[tuple[str, int]]:
    lanes = range(len(run.schedule.lanes))
    return [(name, lane) for lane in lanes for name in names_in(run.engine, lane) if TENSORS[name].kind == kind]


def _is_bad(run: Iteration, name: str, lane: int, index: int) -> bool:
    return not _finite(access.read(run, name, lane, run.schedule.place(index).step, index))
