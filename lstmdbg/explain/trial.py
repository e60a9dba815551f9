"""One iteration, cut loose from the user's run, to be run again with changes on a tape of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lstmdbg.debugger.view import View
from lstmdbg.model.arrays import Array
from lstmdbg.model.dataset import Dataset, Upstream
from lstmdbg.model.engine import Engine
from lstmdbg.model.iteration import Iteration, Override
from lstmdbg.model.network import Network
from lstmdbg.model.schedule import Schedule
from lstmdbg.model.training import State, Training


@dataclass(frozen=True, eq=False)
class Trial:
    """`dataclasses.replace` gives a variant, with a new tape."""

    network: Network
    dataset: Dataset  # the batch alone
    training: Training
    dtype: Any
    number: int
    state: State
    edits: Sequence[Override]

    @classmethod
    def of(cls, view: View) -> "Trial":
        run = view.run
        whole, upstream = run.dataset, run.dataset.upstream

        def batch_of(states: Sequence[Array] | None) -> list[Array] | None:
            return None if states is None else [state[run.rows] for state in states]

        if upstream is not None:
            upstream = Upstream(upstream.dy[run.rows], batch_of(upstream.dh_n), batch_of(upstream.dc_n))
        y = None if whole.y is None else whole.y[run.rows]
        batch = Dataset(run.inputs, y, mask=run.mask, h0=batch_of(whole.h0), c0=batch_of(whole.c0), upstream=upstream)
        training = replace(run.training, batch=run.batch, shuffle=False)
        edits = view.timeline.overrides(run.number)
        return cls(run.network, batch, training, run.engine.dtype, run.number, run.state, edits)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.network, self.dataset, self.dtype)

    @property
    def schedule(self) -> Schedule:
        return self.engine.schedule(self.training)

    @property
    def output_shape(self) -> tuple[int, ...]:
        steps = (self.dataset.steps,) if self.network.readout == "all" else ()
        return self.dataset.samples, *steps, self.network.outputs

    def seeded(self, upstream: Upstream) -> "Trial":
        return replace(self, dataset=replace(self.dataset, upstream=upstream))

    def begin(self, changes: Sequence[Override] = ()) -> Iteration:
        """At an op that the user edited too, the edit comes first."""
        with np.errstate(over="ignore"):
            state = self.state._replace(parameters=self.state.parameters.astype(self.dtype, copy=False))
        return self.engine.begin(self.number, state, self.training, [*self.edits, *changes])

    def backward(self, changes: Sequence[Override] = ()) -> Iteration:
        """Run until all gradients are there."""
        run = self.begin(changes)
        run.advance(run.schedule.index_of("dW"))
        return run


def entering_only_at(schedule: Schedule, lane: int, steps: Array) -> Override:
    """Keep from a cell whatever gradient comes from above before each sample's step."""

    def cut(run: Iteration) -> None:  # until its own op has run, a step's dh holds just what came from above
        np.copyto(run.tape.cells[lane].dh, 0, where=np.arange(schedule.steps)[:, None, None] < steps)

    return Override(schedule.index_of("dh", lane, schedule.steps - 1), cut)
