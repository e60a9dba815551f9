"""Someone else's tensors: which of ours each one is, and how far from it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.arrays import as_array
from lstmdbg.model import access
from lstmdbg.model.arrays import Array
from lstmdbg.model.iteration import Iteration
from lstmdbg.model.schedule import START
from lstmdbg.model.tensors import TENSORS, produced_at, why_absent
from lstmdbg.wording import did_you_mean

_KEY = re.compile(r"(.*?)(?:_l(\d{1,6}))?(_reverse)?", re.DOTALL)
_SPELLINGS = {gate: f"{gate}_gate" for gate in "figo"} | {f"{p}_c": f"{p}_g" for p in ("W", "b", "dW", "db")}
# One file may serve as weights, data and tensors.
_INPUTS = re.compile(r"y|targets|lengths|h0|c0|dy|dh_n|dc_n|(.*\.)?(weight|bias)(_[a-z]{2}(_l\d+)?(_reverse)?)?")
_OF_FIRST_LAYER = ("x", "dx", "tokens", "mask")


@dataclass(frozen=True, eq=False)
class Given:
    key: str  # as they named it
    name: str
    lane: int
    values: Array  # in our shape
    stage: int = START  # the op at which a parameter or its gradient is read

    @property
    def kind(self) -> str:
        return TENSORS[self.name].kind

    def ready_at(self, run: Iteration) -> int:
        """The op from which all of ours is there."""
        ends = (produced_at(run.schedule, self.name, self.lane, step) for step in (0, run.schedule.steps - 1))
        return max(self.stage, *ends)

    def ours(self, run: Iteration) -> Array:
        return _read(run, self.name, self.lane, self.stage)

    def gaps(self, run: Iteration, ours: Array, theirs: Array | None = None) -> Array:
        """Infinite where just one side is finite, and 0 at padding, which every framework fills its own way."""
        theirs = self.values if theirs is None else theirs
        gaps = np.nan_to_num(np.abs(theirs - ours), nan=np.inf, posinf=np.inf)
        gaps = np.where((theirs == ours) | (np.isnan(theirs) & np.isnan(ours)), 0, gaps)
        by_step = self.kind == "frame" or (self.kind == "once" and gaps.ndim > 1 and run.head.all_steps)
        if run.mask is not None and by_step and self.name != "mask":
            gaps[~run.mask] = 0
        return gaps


def read_given(arrays: Mapping[str, Any], run: Iteration) -> tuple[list[Given], list[str]]:
    """Their tensors, and notes on how they were read. `run` has ended."""
    given, notes = list[Given](), list[str]()
    for key, value in arrays.items():
        match = _KEY.fullmatch(key := str(key))
        assert match
        name = _SPELLINGS.get(match[1], match[1])
        if name in TENSORS:
            given += _in_cells(key, name, match[2], bool(match[3]), as_array(value, key), run, notes)
        elif _INPUTS.fullmatch(key):
            notes.append(f"{key} is an input, and is not compared.")
        else:
            hint = did_you_mean(name, TENSORS) or "; names are such as h, c, f_gate, y_pred, loss, dh and dW_f"
            raise LstmdbgError(f"there is no tensor {key[:60]!r} to compare with{hint}")
    if not given:
        raise LstmdbgError("there is nothing to compare: name the arrays as here, such as h, c, y_pred, loss or dW_f")
    return given, notes


def precision_of(arrays: Mapping[str, Any], given: list[Given]) -> np.dtype[Any]:
    """The coarsest type of their results, which may have been widened since."""
    types: list[np.dtype[Any]] = [np.dtype(float)]
    for each in given:
        if TENSORS[each.name].op and each.name not in _OF_FIRST_LAYER:
            stored, values = as_array(arrays[each.key], each.key).dtype, each.values[np.isfinite(each.values)]
            types += [stored] * (stored.kind == "f")
            if (values.astype(np.float32) == values).all() and (values.astype(np.float16) != values).any():
                types.append(np.dtype(np.float32))
    return min(types, key=lambda dtype: dtype.itemsize)


def _read(run: Iteration, name: str, lane: int, stage: int) -> Array:
    if TENSORS[name].kind != "frame":
        return np.array(access.read(run, name, lane, 0, stage), float)
    return run.tape.cells[lane].in_time(access.read_steps(run, name, lane, slice(None))).swapaxes(0, 1).astype(float)


def _in_cells(
    key: str, name: str, layer: str | None, reverse: bool, array: Array, run: Iteration, notes: list[str]
) -> Iterator[Given]:
    lanes, top = run.schedule.lanes, len(run.network.layers) - 1
    depth = int(layer) if layer else 0 if name in _OF_FIRST_LAYER else top
    chosen = [lane for lane, (level, way) in enumerate(lanes) if level == depth and (way == "reverse" or not reverse)]
    if not chosen:
        raise LstmdbgError(
            f"{key} names a cell that this model lacks; it has {', '.join(f'layer {d} {w}' for d, w in lanes)}"
        )
    if reason := why_absent(run.engine, name, chosen[0]):
        raise LstmdbgError(reason)
    of_cell = TENSORS[name].kind != "once" and not name.endswith(("_out", "_embed"))
    if of_cell and top and not layer and name not in _OF_FIRST_LAYER:
        notes.append(f"{key} is read as the top layer's; {name}_l0 would be the first's.")
    shapes = [_read(run, name, lane, START).shape for lane in chosen]
    if len(shapes[0]) == 3 and of_cell and len(chosen) == 2:
        both = (*shapes[0][:2], shapes[0][2] + shapes[1][2])
        if _fits(array.shape, both):  # the two directions side by side, as in a framework's output
            halves = np.split(array.reshape(both).astype(float), [shapes[0][2]], axis=2)
            yield from (Given(key, name, lane, half) for lane, half in zip(chosen, halves, strict=True))
            return
    if not _fits(array.shape, shapes[0]):
        raise LstmdbgError(
            f"{key} has shape {array.shape}, not {shapes[0]}{_advice(array.shape, shapes[0], name, run)}"
        )
    yield Given(key, name, chosen[0], array.reshape(shapes[0]).astype(float))


def _fits(theirs: tuple[int, ...], ours: tuple[int, ...]) -> bool:
    """Axes of length 1 may come and go: a single sample, or vectors kept as columns."""
    return [n for n in theirs if n != 1] == [n for n in ours if n != 1]


def _advice(theirs: tuple[int, ...], ours: tuple[int, ...], name: str, run: Iteration) -> str:
    if TENSORS[name].kind in ("parameter", "gradient"):
        return "; transpose it" if theirs[::-1] == ours else ""
    if len(theirs) == len(ours) > 1 and (theirs[1], theirs[0], *theirs[2:]) == ours:
        return "; the batch comes first: swap its first two axes"
    if ours and theirs[1:] == ours[1:] and theirs:
        return f"; the first iteration has a batch of {run.batch}, which the batch setting changes"
    return ", which is (batch, time, units)" if TENSORS[name].kind == "frame" else ""
